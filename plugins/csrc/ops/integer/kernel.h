// What the kernels for int4, int8 and NVFP4 weights share: activations rounded to int8, and the
// path for a few rows, which reads weights in their stored order and unpacks them in registers.
#pragma once

#include "ops/integer/tile.h"

namespace mbuild {
namespace {

// `Size` is the number of activations that share a scale, and must divide the weight's groups.
template <class Codes, int Size>
class IntegerKernel : public GemmKernel {
 public:
  IntegerKernel(const IntegerWeight<Codes>& weight, const GemmProblem& problem)
      : weight_(weight),
        rows_(problem.rows()),
        inputs_(problem.inputs),
        depth_(round_up(inputs_, Size)) {}

  void convert_row(const float* from, int64_t row) const override {
    for (int64_t input = 0; input < depth_; input += Size) {
      round_block<Codes>(from + input, inputs_ - input, *chunks(row, input),
                         input % kChunkDepth / Size);
    }
  }

 protected:
  static constexpr int kPanelVectors = kPanelWidth / kLanes;
  static constexpr int kTileVectors = kIntegerTileVectors / Codes::kPlanes;
  // The panels that are multiplied together.
  static constexpr int kPanels = ceil_div(kTileVectors, kPanelVectors);
  static constexpr int kWidth = kPanels * kPanelWidth;
  // Unpacking in registers takes three more of them.
  static constexpr int kMaxRowsInRegisters =
      max_of(1, min_of(4, (kRegisters - 7) / (kPanels * kPanelVectors * Codes::kPlanes)));

  // How far ahead each panel is prefetched. A single one is a tenth faster with 4 KiB on Zen 3.
  static constexpr int kAheadBytes = kPanels == 1 ? 4096 : 2048;

  // Up to here, unpacking in each tile beat unpacking once on Zen 4, by a tenth at 16 rows. Intel's
  // cores have fewer pipes for it, so the limit stays well under where the two were level.
  static constexpr int kMaxFewRows = kMaxRowsInRegisters * (Codes::kPlanes == 1 ? 4 : 1);

  int64_t row_bytes() const { return ceil_div(depth_, kChunkDepth) * sizeof(Int8Chunk<Size>); }

  // Activations are stored as [chunk][row].
  Int8Chunk<Size>* chunks(int64_t row, int64_t input) const {
    return reinterpret_cast<Int8Chunk<Size>*>(operands_) + input / kChunkDepth * rows_ + row;
  }

  // The task's last panel stands in for any past it.
  static int64_t panel_output(const GemmTask& task, int64_t column, int panel) {
    const int64_t last = (task.outputs - 1) / kPanelWidth * kPanelWidth;
    return task.first_output + min_of(column + panel * kPanelWidth, last);
  }

  StoredCodes<Codes, Size> stored(const GemmTask& task, int64_t column, int64_t input) const {
    StoredCodes<Codes, Size> codes{weight_.at(task.first_output + column, input), {}, kAheadBytes};
    for (int panel = 1; panel < kPanels; ++panel) {
      codes.offsets[panel] = weight_.at(panel_output(task, column, panel), input) - codes.block;
    }
    return codes;
  }

  // Fills in the zero points of a symmetric weight, which `read_chunk` then leaves alone.
  void start(ChunkScales* scales) const {
    if (weight_.groups.asymmetric()) return;
    for (int panel = 0; panel < kPanels; ++panel) {
      for (float& zero : scales[panel].zero_points) {
        zero = Codes::kMiddle * Codes::kZeroPointSteps - Codes::kOffset;
      }
    }
  }

  MBUILD_INLINE Chunk read_chunk(const GemmTask& task, int64_t column, int64_t input,
                                 ChunkScales* to) const {
    const Groups& groups = weight_.groups;
    const int64_t depth = min_of(kChunkDepth, depth_ - input);
    const int64_t count = (groups.group_of(depth - 1) + 1) * kPanelWidth;
    for (int panel = 0; panel < kPanels; ++panel) {
      const int64_t index = groups.index(panel_output(task, column, panel), groups.group_of(input));
      groups.prefetch(index + 2 * count, count);
      groups.read_scales(index, count, to[panel].scales);
      if (groups.asymmetric()) {
        groups.read_zero_points(index, count, Codes::kOffset, to[panel].zero_points);
      }
    }
    return {to, 0, depth / Size, groups.shift() - __builtin_ctz(Size)};
  }

  // Returns the first output of the panels that follow those at `column`.
  static int64_t next_output(const GemmTask& task, int64_t column) {
    return column + kWidth < task.outputs ? task.first_output + column + kWidth : task.next_output;
  }

  // `read_chunk` prefetches only within a panel, so nothing else requests these in time.
  void prefetch_first_scales(int64_t output) const {
    for (int panel = 0; panel < kPanels; ++panel) {
      weight_.groups.prefetch(weight_.groups.index(output + panel * kPanelWidth, 0),
                              kChunkDepth / Size * 2 * kPanelWidth);
    }
  }

  void run_few_rows(const GemmTask& task) const {
    alignas(kCacheLine) ChunkScales scales[kPanels];
    start(scales);
    for (int64_t column = 0; column < task.outputs; column += kWidth) {
      alignas(kCacheLine) float sums[kMaxFewRows * kWidth];
      std::memset(sums, 0, task.rows * kWidth * sizeof(float));
      const int64_t next = next_output(task, column);
      prefetch_first_scales(next);
      for (int64_t input = 0; input < depth_; input += kChunkDepth) {
        const Chunk chunk = read_chunk(task, column, input, scales);
        StoredCodes<Codes, Size> codes = stored(task, column, input);
        // Near the end of its panels, a tile prefetches the start of those that come next.
        const int64_t ahead = codes.block + codes.ahead - weight_.at(task.first_output + column, 0);
        if (ahead >= weight_.panel_bytes) {
          codes.ahead += (next - task.first_output - column) / kPanelWidth * weight_.panel_bytes -
                         weight_.panel_bytes;
        }
        for (int64_t row = 0; row < task.rows; row += kMaxRowsInRegisters) {
          const int64_t height = min_of(kMaxRowsInRegisters, task.rows - row);
          with_rows<kMaxRowsInRegisters>(height, [&]<int Rows>(Count<Rows>) {
            run_integer_tile<Rows, kPanels * kPanelVectors, Codes::kPlanes, kWidth>(
                chunks(task.first_row + row, input), codes, chunk, sums + row * kWidth);
          });
        }
      }
      write(task, column, 0, task.rows, sums);
    }
  }

  // `sums` has kWidth columns, and starts at the task's first row.
  void write(const GemmTask& task, int64_t column, int64_t first_row, int64_t end_row,
             const float* sums) const {
    const float* scales = weight_.groups.output_scales() + task.first_output + column;
    for (int64_t row = first_row; row < end_row; ++row) {
      float* to = task.row(row) + column;
      for_each_vector(min_of(kWidth, task.outputs - column), [&](int64_t i, int count) {
        const Floats scale = load(scales + i, count) * Codes::kGain;
        task.write(to + i, load(sums + row * kWidth + i) * scale, count);
      });
    }
  }

  const IntegerWeight<Codes> weight_;
  const int64_t rows_, inputs_, depth_;
};

}  // namespace
}  // namespace mbuild
