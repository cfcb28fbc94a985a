// Binds each op of a step program to its kernel. Shapes are checked here, once, so that a wrong
// program is an error and the kernels need no checks.
#include <stdexcept>

#include "cpu_executor.h"

namespace mbuild {

class CpuExecutor::Operands {
 public:
  Operands(const Instruction& instruction, const std::deque<Buffer>& buffers)
      : instruction_(instruction), buffers_(buffers) {}

  void require(bool condition, const std::string& what) const {
    if (!condition) throw std::invalid_argument(instruction_.op + ": " + what);
  }

  const std::string& op() const { return instruction_.op; }
  int64_t width(size_t index) const { return buffer(index).width; }
  bool per_sample(size_t index) const { return buffer(index).per_sample; }

  // The matrix is filled in anew for each step.
  const Matrix* matrix(size_t index, int64_t width, bool per_sample) const {
    require(buffer(index).width == width && buffer(index).per_sample == per_sample,
            "a buffer has the wrong shape");
    return &buffer(index).matrix;
  }

  // One with the rows of the first operand.
  const Matrix* matrix(size_t index, int64_t width) const {
    return matrix(index, width, per_sample(0));
  }

  const float* vector(size_t index, int64_t size) const {
    return static_cast<const float*>(weight(index, size * sizeof(float)));
  }

  Panels panels(int64_t outputs, int64_t inputs, bool fp8) const {
    const int64_t elements = (outputs + kPanelWidth - 1) / kPanelWidth * kPanelWidth *
                             ((inputs + kQuad - 1) / kQuad * kQuad);
    return {weight(0, elements * (fp8 ? 1 : 2)), outputs, inputs,
            fp8 ? vector(1, outputs) : nullptr};
  }

  template <class Number>
  Number attribute(const std::string& name) const {
    require(instruction_.attributes.contains(name), "the attribute " + name + " is missing");
    return static_cast<Number>(instruction_.attributes.at(name));
  }

 private:
  const Buffer& buffer(size_t index) const {
    require(index < instruction_.buffers.size() &&
                size_t(instruction_.buffers[index]) < buffers_.size(),
            "a buffer is missing");
    return buffers_[instruction_.buffers[index]];
  }

  const void* weight(size_t index, size_t bytes) const {
    require(index < instruction_.weights.size() && instruction_.weights[index].size() == bytes,
            "a weight is missing or has the wrong size");
    return instruction_.weights[index].data();
  }

  const Instruction& instruction_;
  const std::deque<Buffer>& buffers_;
};

std::function<void()> CpuExecutor::bind(const Instruction& instruction,
                                        const std::deque<Buffer>& buffers) {
  const Operands in(instruction, buffers);
  const std::string& op = instruction.op;
  const int64_t width = in.width(0);

  const Matrix* x = in.matrix(0, width);
  if (op == "RmsNorm") {
    return [this, x, weight = in.vector(0, width), epsilon = in.attribute<float>("epsilon"),
            out = in.matrix(1, width)] { kernels_.rms_norm(pool_, *x, weight, epsilon, *out); };
  }
  if (op == "AddRmsNorm") {
    return [this, x, update = in.matrix(1, width), weight = in.vector(0, width),
            epsilon = in.attribute<float>("epsilon"), out = in.matrix(2, width),
            sum = in.matrix(3, width)] {
      kernels_.add_rms_norm(pool_, *x, *update, weight, epsilon, *out, *sum);
    };
  }
  // The CPU leaves activations unquantized, so it has no use for a static input scale.
  if (op == "Bf16Gemm" || op == "Fp8Gemm" || op == "Fp8StaticGemm") {
    return [this, x, weight = in.panels(in.width(1), width, op != "Bf16Gemm"),
            out = in.matrix(1, in.width(1))] { kernels_.gemm(pool_, *x, weight, *out); };
  }
  if (op == "BiasAdd") {
    return [this, x, bias = in.vector(0, width), out = in.matrix(1, width)] {
      kernels_.bias_add(pool_, *x, bias, *out);
    };
  }
  if (op == "SwiGlu") {
    return [this, x, out = in.matrix(1, width / 2)] { kernels_.swiglu(pool_, *x, *out); };
  }
  if (op == "ResidualAdd") {
    return [this, x, update = in.matrix(1, width), out = in.matrix(2, width)] {
      kernels_.residual_add(pool_, *x, *update, *out);
    };
  }
  if (op == "ErfGelu") {
    return [this, x, out = in.matrix(1, width)] { kernels_.gelu(pool_, *x, *out); };
  }
  if (op == "GridRotaryTable") {
    return [this, x = in.matrix(0, 2), frequencies = in.vector(0, in.width(1) / 2),
            out = in.matrix(1, in.width(1))] {
      kernels_.grid_rotary_table(pool_, *x, frequencies, *out);
    };
  }
  if (op == "ImageAttention") return bind_image_attention(in);
  in.require(&buffers == &buffers_, "it runs only in a step");
  return bind_for_step(in);
}

std::function<void()> CpuExecutor::bind_for_step(const Operands& in) {
  const std::string& op = in.op();
  const int64_t width = in.width(0);
  if (op == "EmbeddingWithImages") {
    takes_images_ = true;
    return [this, table = in.panels(vocabulary_, width, false), images = in.matrix(0, width, false),
            out = in.matrix(1, width)] {
      kernels_.embedding(pool_, step_.tokens.data(), table, *images, *out);
    };
  }
  if (op == "Embedding") {
    return [this, table = in.panels(vocabulary_, width, false), out = in.matrix(0, width, false)] {
      kernels_.embedding(pool_, step_.tokens.data(), table, {}, *out);
    };
  }
  if (op == "RotaryTable") {
    return
        [this, frequencies = in.vector(0, width / 2), amplitude = in.attribute<float>("amplitude"),
         out = in.matrix(0, cache_.head_dim, false)] {
          kernels_.rotary_table(pool_, step_.positions.data(), frequencies, amplitude, *out);
        };
  }
  if (op == "PagedWindowAttention") return bind_attention(in);
  if (op == "GatherRows") {
    return [this, x = in.matrix(0, width, false), out = in.matrix(1, width, true)] {
      kernels_.gather_rows(pool_, *x, step_.sample_rows.data(), *out);
    };
  }
  throw std::invalid_argument("the CPU has no kernel for the op " + op);
}

std::function<void()> CpuExecutor::bind_image_attention(const Operands& in) {
  const int64_t heads = in.attribute<int>("heads"), dim = in.width(1);
  const Matrix* qkv = in.matrix(0, 3 * heads * dim);
  const ImagePart part{in.attribute<int>("head"), in.attribute<int>("first_row"),
                       in.attribute<int>("rows")};
  in.require(dim % 2 == 0 && dim <= kMaxHeadDim, "the heads are of a shape that the kernel lacks");
  in.require(0 <= part.head && part.head < heads && 0 <= part.first_row && 0 < part.rows &&
                 part.first_row + part.rows <= qkv->rows,
             "the part is outside the image");
  return [this, qkv, part, rotary = in.matrix(1, dim), out = in.matrix(2, heads * dim)] {
    kernels_.image_attention(pool_, *qkv, *rotary, part, *out);
  };
}

std::function<void()> CpuExecutor::bind_attention(const Operands& in) {
  const int group = in.attribute<int>("group"), slot = in.attribute<int>("slot");
  in.require(size_t(group) < cache_.windows.size() && 0 <= slot && slot < cache_.layers,
             "the layer is outside the cache");
  const AttentionLayer layer{in.attribute<int>("heads"),
                             in.attribute<int>("kv_heads"),
                             cache_.head_dim,
                             in.attribute<int>("window"),
                             in.attribute<float>("query_scale_beta"),
                             in.attribute<int>("query_scale_length"),
                             cache_memory_ + slot * cache_.layer_bytes(),
                             cache_.page_bytes(),
                             cache_.fp8};
  in.require(layer.kv_heads == cache_.kv_heads && layer.window == cache_.windows[group],
             "the layer does not match its group");
  in.require(layer.heads > 0 && layer.heads % layer.kv_heads == 0 &&
                 layer.head_dim % kPanelWidth == 0 && layer.head_dim <= kMaxHeadDim &&
                 layer.query_scale_length > 0,
             "the heads are of a shape that the kernel lacks");

  const int64_t dim = layer.head_dim;
  return [this, layer, group, qkv = in.matrix(0, (layer.heads + 2 * layer.kv_heads) * dim, false),
          rotary = in.matrix(1, dim), out = in.matrix(2, layer.heads * dim)] {
    const int sequences = static_cast<int>(step_.requests.size());
    const PagedBatch batch{sequences, step_.sequence_offsets.data(), step_.positions.data(),
                           step_.table_offsets.data() + group * sequences, step_.page_table.data()};
    kernels_.attention(pool_, *qkv, *rotary, batch, layer, *out);
  };
}

}  // namespace mbuild
