// out = x * weight^T for a weight in one of the formats of ops/gemm/float_formats.h.
//
// A task owns a block of rows and kBlockPanels panels. It walks the inputs in blocks that keep the
// weights in L2 and a tile's rows in L1, and prefetches the next block of weights meanwhile.
#pragma once

#include "ops/gemm/float_formats.h"
#include "ops/gemm/tasks.h"
#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kBlockPanels = kTaskWidth / kPanelWidth;
// 2 KiB a row: a tile's rows take 12 KiB of L1, and an upcast block 128 KiB of L2.
constexpr int kBlockDepth = 2048 / sizeof(Operand);
// The extra cache line keeps a tile's rows out of each other's L1 sets.
constexpr int kOperandStride = kBlockDepth + kCacheLine / sizeof(Operand);

template <class Format>
class FloatGemm : public GemmKernel {
 public:
  FloatGemm(const Operands& in, const GemmProblem& problem)
      : weight_(in, problem.weight_outputs, problem.inputs),
        rows_(problem.rows()),
        inputs_(problem.inputs),
        depth_(round_up(inputs_, kQuad)) {}

  // A task's rows stay in L3, since every task beside it rereads them.
  Limits limits(int64_t /*longest_segment*/) const override {
    constexpr int64_t kCachedBytes = 8 << 20;
    return {
        .operand_bytes = ceil_div(depth_, kBlockDepth) * rows_ * kOperandStride * sizeof(Operand),
        .workspace_bytes = sizeof(Workspace),
        .tile_rows = kTileRows,
        .task_rows = min_of(kMaxBlockRows, max_of(96, kCachedBytes / (depth_ * sizeof(Operand)))),
        .task_outputs = kTaskWidth};
  }

  void convert_row(const float* from, int64_t row) const override {
    for (int64_t input = 0; input < inputs_; input += kBlockDepth) {
      Operand* to = operands(row, input);
      for_each_vector(min_of(kBlockDepth, inputs_ - input), [&](int64_t i, int count) {
        store_operands(to + i, load(from + input + i, count));
      });
    }
  }

  void run_task(const GemmTask& task, void* workspace) const override {
    run_block({task, task.first_output / kPanelWidth, ceil_div(task.outputs, kPanelWidth)},
              *static_cast<Workspace*>(workspace));
  }

 private:
  using Weight = typename Format::Weight;

  static constexpr bool kGrouped = Grouped<Format>;
  static constexpr int kQuadBytes = kQuadElements * sizeof(Weight);
  // How far ahead a lone tile prefetches: 1 KiB of BF16, or 2 KiB of FP8. Both were the fastest on
  // Zen 4, where prefetching into L1 instead of L2 cost a tenth of the bandwidth.
  static constexpr int kNearQuads = sizeof(Weight) == 2 ? 8 : 32;
  // These are for run_tile_among_many. kRowStep is the bytes of rows to prefetch for each quad.
  static constexpr int kManyTiles = 8, kBurstQuads = 32;
  static constexpr int kRowStep =
      ceil_div(kTileRows * kOperandStride * sizeof(Operand), kBlockPanels* kBlockDepth / kQuad);

  struct Workspace {
    float scales[kBlockDepth / 16 * kTaskWidth];  // [group][output], for one block of inputs
    float sums[kMaxBlockRows * kTaskWidth];
    Operand upcast_weights[kBlockPanels * kBlockDepth * kPanelWidth];
  };

  struct Block : GemmTask {
    int64_t first_panel, panels;
  };

  // Operands are stored as [input block][row][kOperandStride].
  Operand* operands(int64_t row, int64_t input) const {
    return reinterpret_cast<Operand*>(operands_) +
           (input / kBlockDepth * rows_ + row) * kOperandStride;
  }

  void run_block(const Block& block, Workspace& workspace) const {
    const int64_t stride = depth_ * kPanelWidth;
    const Weight* first = weight_.panels.data + block.first_panel * stride;
    for (int64_t input = 0; input < depth_; input += kBlockDepth) {
      const Weight* weights = first + input * kPanelWidth;
      const int64_t quads = min_of(kBlockDepth, depth_ - input) / kQuad;
      const bool last = input + kBlockDepth >= depth_;
      const Weight* next =
          last ? weight_.panels.data + block.next_output * depth_ : weights + quads * kQuadElements;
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
                           to + group * kTaskWidth + panel * kPanelWidth);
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
      float* own = workspace.sums + (depth_ > kBlockDepth ? row * kTaskWidth : 0);
      const Operand* next_x =
          t + 1 < tiles ? x + height * kOperandStride : operands(block.first_row, next_input);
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
          if constexpr (Width == 1 && Rows > 4 && !kGrouped) {
            if (tiles >= kManyTiles) {
              return run_tile_among_many<Rows>(x, weights + panel * stride, quads, input > 0, ahead,
                                               past(next_x, panel * quads * kRowStep),
                                               own + panel * kPanelWidth);
            }
          }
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
      const void* at = past(ahead.base, ahead.offset + quad * ahead.step);
      // A lone tile that spans the block is bound by memory, so it stays just ahead of itself.
      if (Width == kBlockPanels && ahead.alone) {
        const int64_t soon = quad + kNearQuads;
        at = soon < quads ? past(weights, soon * kQuadBytes)
                          : past(ahead.base, (soon - quads) * kQuadBytes);
      }
      MBUILD_UNROLLED(int panel = 0; panel < Width; ++panel) {
        prefetch_quad<Weight, kL2>(at, panel * ahead.stride);
      }
    };
    const auto panel_at = [=](int panel) { return weights + panel * stride; };
    Tile<Rows, Width> tile;
    if constexpr (kGrouped) {
      const int64_t group_quads = weight_.groups.size() / kQuad;
      for (int64_t first = 0; first < quads; first += group_quads, scales += kTaskWidth) {
        tile.start(sums, kTaskWidth, false);
        tile.template accumulate<kOperandStride>(
            x + first * kQuad, [=](int panel) { return panel_at(panel) + first * kQuadElements; },
            min_of(group_quads, quads - first), [=](int64_t quad) { prefetch(first + quad); });
        tile.finish_scaled(sums, kTaskWidth, scales, resume || first > 0);
      }
    } else {
      tile.start(sums, kTaskWidth, resume);
      tile.template accumulate<kOperandStride>(x, panel_at, quads, prefetch);
      tile.finish(sums, kTaskWidth);
    }
  }

  // Many rows come from L3, so a tile of one panel also prefetches its share of the next tile's.
  // It does so in bursts, which leave the loop to arithmetic. On Zen 3 that gains up to a sixth.
  template <int Rows, class Source>
  static __attribute__((noinline)) void run_tile_among_many(const Operand* x, const Source* weights,
                                                            int64_t quads, bool resume,
                                                            const Lookahead& ahead,
                                                            const void* next_rows, float* sums) {
    Tile<Rows, 1> tile;
    tile.start(sums, kTaskWidth, resume);
    for (int64_t first = 0; first < quads; first += kBurstQuads) {
      prefetch_bytes<kL2>(next_rows, first * kRowStep, kBurstQuads * kRowStep);
      prefetch_bytes<kL2>(ahead.base, ahead.offset + first * ahead.step, kBurstQuads * ahead.step);
      tile.template accumulate<kOperandStride>(
          x + first * kQuad, [=](int) { return weights + first * kQuadElements; },
          min_of(kBurstQuads, quads - first), [](int64_t) {});
    }
    tile.finish(sums, kTaskWidth);
  }

  // Rows of the output lie too far apart for the hardware's prefetcher.
  static MBUILD_INLINE void request_out(const Block& block, int64_t first, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) request_floats(block.row(first + row), kTaskWidth);
  }

  void write(const Block& block, int64_t first, int64_t rows, const float* sums) const {
    for (int64_t row = 0; row < rows; ++row) {
      float* to = block.row(first + row);
      for_each_vector(block.outputs, [&](int64_t i, int count) {
        const Floats sum = load(sums + row * kTaskWidth + i);
        block.write(to + i, weight_.dequantize(sum, block.first_output + i, count), count);
      });
    }
  }

  const Format weight_;
  const int64_t rows_, inputs_, depth_;
};

}  // namespace
}  // namespace mbuild
