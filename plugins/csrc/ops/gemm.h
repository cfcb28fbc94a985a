// out = x * weight^T for a weight in one of the formats of ops/weight_formats.h.
//
// A task owns a block of rows and kBlockPanels panels. It walks the inputs in blocks that keep the
// weights in L2 and a tile's rows in L1, and prefetches the next block of weights meanwhile.
#pragma once

#include "ops/groups.h"
#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kBlockPanels = 4;
constexpr int kBlockWidth = kBlockPanels * kPanelWidth;
// 2 KiB a row: a tile's rows take 12 KiB of L1, and an upcast block 128 KiB of L2.
constexpr int kBlockDepth = 2048 / sizeof(Operand);
// The extra cache line keeps a tile's rows out of each other's L1 sets.
constexpr int kOperandStride = kBlockDepth + kCacheLine / sizeof(Operand);
// Zen 5's own prefetcher loses track of several panels at once. 2 KiB and more were no faster.
constexpr int kNearBytes = 1024;

template <class Format>
class Gemm {
 public:
  Gemm(ThreadPool& pool, Matrix x, const Format& weight, Matrix out)
      : pool_(pool),
        x_(x),
        weight_(weight),
        out_(out),
        depth_(round_up(x.columns, kQuad)),
        panels_(ceil_div(out.columns, kPanelWidth)) {}

  void run() {
    convert_rows();
    const int64_t block_rows = rows_per_block();
    const int64_t column_blocks = ceil_div(panels_, kBlockPanels);
    pool_.reserve_thread_scratch(sizeof(Workspace));
    pool_.parallel_for(ceil_div(x_.rows, block_rows) * column_blocks,
                       [&](int64_t task, int thread) {
                         const int64_t row = task / column_blocks * block_rows;
                         const int64_t panel = task % column_blocks * kBlockPanels;
                         run_block({row, min_of(block_rows, x_.rows - row), panel,
                                    min_of(kBlockPanels, panels_ - panel)},
                                   *static_cast<Workspace*>(pool_.thread_scratch(thread)));
                       });
  }

 private:
  using Weight = typename Format::Weight;

  static constexpr bool kGrouped = requires(Format format) { format.groups; };

  struct Workspace {
    float scales[kBlockDepth / 16 * kBlockWidth];  // [group][output], for one block of inputs
    float sums[kMaxBlockRows * kBlockWidth];
    Operand upcast_weights[kBlockPanels * kBlockDepth * kPanelWidth];
  };

  struct Block {
    int64_t first_row, rows, first_panel, panels;
  };

  // The blocks of rows are equal, and small enough to stay in L3: every column block rereads them.
  int64_t rows_per_block() const {
    constexpr int64_t kCachedBytes = 8 << 20;
    const int64_t limit =
        min_of(kMaxBlockRows, max_of(96, kCachedBytes / (depth_ * sizeof(Operand))));
    return round_up(ceil_div(x_.rows, ceil_div(x_.rows, limit)), kTileRows);
  }

  // Operands are stored as [input block][row][kOperandStride].
  Operand* operands(int64_t row, int64_t input) const {
    return operands_ + (input / kBlockDepth * x_.rows + row) * kOperandStride;
  }

  void convert_rows() {
    operands_ = static_cast<Operand*>(pool_.shared_scratch(ceil_div(depth_, kBlockDepth) * x_.rows *
                                                           kOperandStride * sizeof(Operand)));
    for_each_row(pool_, x_, [&](int64_t row) {
      for (int64_t input = 0; input < x_.columns; input += kBlockDepth) {
        const float* from = x_.row(row) + input;
        Operand* to = operands(row, input);
        for_each_vector(min_of(kBlockDepth, x_.columns - input), [&](int64_t i, int count) {
          store_operands(to + i, load(from + i, count));
        });
      }
    });
  }

  void run_block(const Block& block, Workspace& workspace) const {
    const int64_t stride = depth_ * kPanelWidth;
    const Weight* first = weight_.panels.data + block.first_panel * stride;
    for (int64_t input = 0; input < depth_; input += kBlockDepth) {
      const Weight* weights = first + input * kPanelWidth;
      const int64_t quads = min_of(kBlockDepth, depth_ - input) / kQuad;
      const bool last = input + kBlockDepth >= depth_;
      const Weight* next = last ? first + block.panels * stride : weights + quads * kQuadElements;
      if constexpr (kGrouped) read_scales(block, input, quads * kQuad, workspace.scales);
      constexpr int kFromRows = upcast_from_rows(std::is_same_v<Weight, Fp8>);
      if constexpr (!std::is_same_v<Weight, Operand> && kFromRows <= kMaxBlockRows) {
        if (block.rows >= kFromRows) {
          upcast(weights, stride, block.panels, quads, workspace.upcast_weights);
          multiply(block, input, workspace.upcast_weights, kBlockDepth * kPanelWidth, next,
                   workspace);
          continue;
        }
      }
      multiply(block, input, weights, stride, next, workspace);
    }
  }

  void read_scales(const Block& block, int64_t input, int64_t depth, float* to) const {
    const Groups& groups = weight_.groups;
    for (int64_t panel = 0; panel < block.panels; ++panel) {
      const int64_t first =
          groups.index((block.first_panel + panel) * kPanelWidth, groups.group_of(input));
      for (int64_t group = 0; group <= groups.group_of(depth - 1); ++group) {
        groups.read_scales(first + group * kPanelWidth, kPanelWidth,
                           to + group * kBlockWidth + panel * kPanelWidth);
      }
    }
  }

  static void upcast(const Weight* from, int64_t stride, int64_t panels, int64_t quads,
                     Operand* to) {
    for (int64_t panel = 0; panel < panels; ++panel) {
      for (int64_t quad = 0; quad < quads; ++quad) {
        OperandVector slices[kQuadSlices * kPanelParts];
        MBUILD_UNROLLED(int i = 0; i < kQuadSlices * kPanelParts; ++i) {
          slices[i] = load_slice(from + panel * stride + quad * kQuadElements, i / kPanelParts,
                                 i % kPanelParts);
        }
        Operand* quad_out = to + panel * kBlockDepth * kPanelWidth + quad * kQuadElements;
        MBUILD_UNROLLED(int i = 0; i < kQuadSlices * kPanelParts; ++i) {
          std::memcpy(quad_out + i * kLanes * kSliceDepth, &slices[i], sizeof(OperandVector));
        }
      }
    }
  }

  // Multiplies one block of inputs for all of the rows. Each tile prefetches its share of `next`.
  template <class Source>
  void multiply(const Block& block, int64_t input, const Source* weights, int64_t stride,
                const Weight* next, Workspace& workspace) const {
    constexpr int kQuadBytes = kQuadElements * sizeof(Weight);
    const int64_t quads = min_of(kBlockDepth, depth_ - input) / kQuad;
    const int64_t next_stride = depth_ * kPanelWidth * sizeof(Weight);
    const int64_t next_input = input + kBlockDepth < depth_ ? input + kBlockDepth : 0;
    const int64_t next_quads = min_of(kBlockDepth, depth_ - next_input) / kQuad;
    const int64_t tiles = ceil_div(block.rows, kTileRows);
    const int64_t step = min_of(kQuadBytes, ceil_div(next_quads * kQuadBytes, tiles * quads));
    // Each line is prefetched only once: Skylake repeats the page walk for every prefetch of a page
    // that is not in the TLB.
    const int64_t skip = (1 << (31 - __builtin_clz(kQuadBytes / step))) - 1;

    // Tiles of near-equal height: 16 rows as 6 + 5 + 5 keep the multipliers busier than 6 + 6 + 4.
    for (int64_t t = 0, row = 0; t < tiles; ++t) {
      const int64_t height = ceil_div(block.rows - row, tiles - t);
      const Operand* x = operands(block.first_row + row, input);
      // Sums that no later block resumes can all use the same few lines of L1.
      float* own = workspace.sums + (depth_ > kBlockDepth ? row * kBlockWidth : 0);
      if (next_input == 0) request_out(block, row, height);
      with_rows<kTileRows>(height, [&]<int Rows>(Count<Rows>) {
        constexpr int kWidest = tile_panels(Rows, std::is_same_v<Source, Fp8>);
        for_each_tile<kWidest>(0, block.panels, [&]<int Width>(Count<Width>, int64_t panel) {
          const Lookahead ahead{next,
                                panel * next_stride + t * quads * step,
                                next_stride,
                                step,
                                tiles == 1 ? 0 : skip,
                                tiles == 1};
          run_tile<Rows, Width>(x, weights + panel * stride, stride, quads, input > 0, ahead,
                                workspace.scales + panel * kPanelWidth, own + panel * kPanelWidth);
        });
      });
      if (next_input == 0) write(block, row, height, own);
      row += height;
    }
  }

  // Quad q of a tile prefetches at base + offset + panel * stride + q * step, in bytes,
  // unless q has a bit of `skip`.
  struct Lookahead {
    const void* base;
    int64_t offset, stride, step, skip;
    bool alone;
  };

  template <int Rows, int Width, class Source>
  __attribute__((noinline)) void run_tile(const Operand* x, const Source* weights, int64_t stride,
                                          int64_t quads, bool resume, const Lookahead ahead,
                                          const float* scales, float* sums) const {
    const auto prefetch = [=](int64_t quad) __attribute__((always_inline)) {
      if (quad & ahead.skip) return;
      MBUILD_UNROLLED(int panel = 0; panel < Width; ++panel) {
        // A lone tile that spans the block is bound by memory, so it prefetches only for itself.
        if (Width == kBlockPanels && ahead.alone) {
          prefetch_quad<Weight, kL1>(weights + panel * stride + quad * kQuadElements, kNearBytes);
        } else {
          prefetch_quad<Weight, kL2>(ahead.base,
                                     ahead.offset + panel * ahead.stride + quad * ahead.step);
        }
      }
    };
    const auto panel_at = [=](int panel) { return weights + panel * stride; };
    Tile<Rows, Width> tile;
    if constexpr (kGrouped) {
      const int64_t group_quads = weight_.groups.size() / kQuad;
      for (int64_t first = 0; first < quads; first += group_quads, scales += kBlockWidth) {
        tile.start(sums, kBlockWidth, false);
        tile.template accumulate<kOperandStride>(
            x + first * kQuad, [=](int panel) { return panel_at(panel) + first * kQuadElements; },
            min_of(group_quads, quads - first), [=](int64_t quad) { prefetch(first + quad); });
        tile.finish_scaled(sums, kBlockWidth, scales, resume || first > 0);
      }
    } else {
      tile.start(sums, kBlockWidth, resume);
      tile.template accumulate<kOperandStride>(x, panel_at, quads, prefetch);
      tile.finish(sums, kBlockWidth);
    }
  }

  // Rows of the output lie too far apart for the hardware's prefetcher.
  MBUILD_INLINE void request_out(const Block& block, int64_t first, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      request_floats(out_.row(block.first_row + first + row) + block.first_panel * kPanelWidth,
                     kBlockWidth);
    }
  }

  void write(const Block& block, int64_t first, int64_t rows, const float* sums) const {
    const int64_t column = block.first_panel * kPanelWidth;
    for (int64_t row = 0; row < rows; ++row) {
      float* to = out_.row(block.first_row + first + row) + column;
      for_each_vector(min_of(kBlockWidth, out_.columns - column), [&](int64_t i, int count) {
        const Floats sum = load(sums + row * kBlockWidth + i);
        store(to + i, weight_.dequantize(sum, column + i, count), count);
      });
    }
  }

  ThreadPool& pool_;
  const Matrix x_;
  const Format weight_;
  const Matrix out_;
  const int64_t depth_, panels_;
  Operand* operands_ = nullptr;
};

template <class Format>
void gemm(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, in.width(1));
  const Format weight(in, out.columns, x.columns);
  if (x.rows > 0) Gemm<Format>(pool, x, weight, out).run();
}

}  // namespace
}  // namespace mbuild
