// out = x * weight^T on AMX, for a weight in one of the formats of ops/gemm/float_formats.h.
//
// The tiles consume data faster than any cache but L1 gives it. So a block of two panels stays in
// L1 while the rows stream past it from L2, where a task's sums also stay.
#pragma once

#include "ops/amx/tiles.h"
#include "ops/gemm/float_formats.h"
#include "ops/gemm/tasks.h"

namespace mbuild {
namespace {

template <class Format>
class FloatGemm : public GemmKernel {
 public:
  FloatGemm(const Operands& in, const GemmProblem& problem)
      : weight_(in, problem.weight_outputs, problem.inputs),
        rows_(problem.rows()),
        inputs_(problem.inputs),
        depth_(round_up(inputs_, kQuad)) {}

  // A task is wide where rereading the rows for each task would have to come from L3.
  Limits limits(int64_t longest_segment) const override {
    constexpr int64_t kCachedBytes = 512 << 10;
    const bool cached = longest_segment * depth_ * int64_t{sizeof(Bf16)} <= kCachedBytes;
    return {.operand_bytes =
                (ceil_div(depth_, kBlockDepth) * rows_ + kAmxRows) * kStride * sizeof(Bf16),
            .workspace_bytes = sizeof(Workspace),
            .tile_rows = kAmxRows,
            .task_rows = kMaxRows,
            .task_outputs = cached ? kTaskWidth : kMaxOutputs};
  }

  void convert_row(const float* from, int64_t row) const override {
    for (int64_t input = 0; input < inputs_; input += kBlockDepth) {
      Bf16* to = operands(row, input);
      const int64_t depth = min_of(kBlockDepth, inputs_ - input);
      for_each_vector(depth, [&](int64_t i, int count) {
        store_operands(to + i, load(from + input + i, count));
      });
      std::memset(to + round_up(depth, kLanes), 0, kStepDepth * sizeof(Bf16));
    }
  }

  void run_task(const GemmTask& task, void* memory) const override {
    const TileShapes shapes(task.rows);
    Workspace& workspace = *static_cast<Workspace*>(memory);
    Finished finished;
    // A few rows are bound by memory, and read each pair of panels from end to end.
    const int64_t width = task.rows <= kPairRows ? kPairWidth : task.outputs;
    for (int64_t first = 0; first < task.outputs; first += width) {
      const int64_t end = min_of(first + width, task.outputs);
      for (int64_t input = 0; input < depth_; input += kBlockDepth) {
        for (int64_t column = first; column < end; column += kPairWidth) {
          const Weight* next =
              column + kPairWidth < end      ? at(task.first_output + column + kPairWidth, input)
              : input + kBlockDepth < depth_ ? at(task.first_output + first, input + kBlockDepth)
              : end < task.outputs           ? at(task.first_output + end, 0)
                                             : at(task.next_output, 0);
          multiply_block(task, column, input, next, workspace, finished);
        }
      }
    }
    write(task, finished, kPairRows);
  }

 private:
  using Weight = typename Format::Weight;

  static constexpr int kPairWidth = 2 * kPanelWidth, kPairRows = 2 * kAmxRows;
  // A block of weights takes 32 of L1's 48 KiB. The zeros after a row's block fill its last step.
  static constexpr int kBlockDepth = 512, kStride = kBlockDepth + kStepDepth;
  static constexpr int kMaxRows = 512, kMaxOutputs = 320;

  struct Workspace {
    Bf16 upcast[2][kBlockDepth * kPanelWidth + kStepElements];
    float group_sums[kPairRows * kPairWidth];
    float sums[kMaxOutputs / kPairWidth][kMaxRows * kPairWidth];
  };

  // Rows whose sums are complete. They are written while the tiles work on the next ones.
  struct Finished {
    int64_t row = 0, end = 0, column = 0;
    const float* sums = nullptr;
  };

  // Operands are stored as [input block][row][kStride].
  Bf16* operands(int64_t row, int64_t input) const {
    return reinterpret_cast<Bf16*>(operands_) + (input / kBlockDepth * rows_ + row) * kStride;
  }

  const Weight* at(int64_t output, int64_t input) const {
    return weight_.panels.data + output * depth_ + input * kPanelWidth;
  }

  void multiply_block(const GemmTask& task, int64_t column, int64_t input, const Weight* next,
                      Workspace& workspace, Finished& finished) const {
    const int64_t depth = min_of(kBlockDepth, depth_ - input), steps = ceil_div(depth, kStepDepth);
    const int64_t left = task.first_output + column;
    const int64_t outputs[] = {left,
                               column + kPanelWidth < task.outputs ? left + kPanelWidth : left};
    const bool last = input + kBlockDepth >= depth_;
    const bool in_place = std::is_same_v<Weight, Bf16> && depth % kStepDepth == 0;
    const int64_t quarter = min_of(kBlockDepth, depth_) * kPanelWidth * sizeof(Weight) / 4;
    Prefetcher<8> ahead(
        [&](int i) {
          return past(next, i / 4 * depth_ * kPanelWidth * sizeof(Weight) + i % 4 * quarter);
        },
        quarter, (ceil_div(task.rows, kPairRows) + !in_place) * steps);

    const Bf16* panels[2];
    for (int i = 0; i < 2; ++i) {
      panels[i] =
          in_place ? reinterpret_cast<const Bf16*>(at(outputs[i], input)) : workspace.upcast[i];
    }
    if (!in_place) {
      for (int64_t first = 0; first < depth; first += kStepDepth) {
        ahead.request();
        for (int i = 0; i < 2; ++i) {
          copy_quads(at(outputs[i], input + first), min_of(kStepDepth, depth - first) / kQuad,
                     workspace.upcast[i] + first * kPanelWidth);
        }
      }
      for (Bf16* panel : workspace.upcast) {
        if (depth % kStepDepth) std::memset(panel + depth * kPanelWidth, 0, kStepElements * 2);
      }
    }

    for (int64_t row = 0; row < task.rows; row += kPairRows) {
      const int64_t rows = min_of(kPairRows, task.rows - row);
      float* sums = workspace.sums[column / kPairWidth] + row * kPairWidth;
      const TileProduct product{operands(task.first_row + row, input),
                                kStride,
                                panels[0],
                                panels[1],
                                steps,
                                sums,
                                kPairWidth,
                                input > 0};
      int64_t requested = last ? 0 : rows;
      const auto between = [&]() __attribute__((always_inline)) {
        ahead.request();
        write(task, finished, 2);
        for (int i = 0; i < 2 && requested < rows; ++i) {
          request_floats(task.row(row + requested++) + column, kPairWidth);
        }
      };
      if constexpr (Grouped<Format>) {
        multiply_groups(product, rows, outputs, input, depth, workspace.group_sums, between);
      } else {
        product.run<true>(rows, between);
      }
      write(task, finished, kPairRows);
      if (last) finished = {row, row + rows, column, sums};
    }
  }

  // Multiplies each group alone, and adds it to the sums with its scales.
  template <class Between>
  MBUILD_INLINE void multiply_groups(const TileProduct& whole, int64_t rows, const int64_t* outputs,
                                     int64_t input, int64_t depth, float* group_sums,
                                     const Between& between) const {
    const Groups& groups = weight_.groups;
    alignas(kCacheLine) Bf16 padded[2][kStepElements];
    for (int64_t first = 0; first < depth; first += groups.size()) {
      TileProduct group{whole.x + first,
                        kStride,
                        whole.left + first * kPanelWidth,
                        whole.right + first * kPanelWidth,
                        ceil_div(min_of(groups.size(), depth - first), kStepDepth),
                        group_sums,
                        kPairWidth,
                        false};
      if (groups.size() < kStepDepth) {
        std::memset(padded, 0, sizeof padded);
        const size_t bytes = groups.size() * kPanelWidth * sizeof(Bf16);
        group.left = static_cast<Bf16*>(std::memcpy(padded[0], group.left, bytes));
        group.right = static_cast<Bf16*>(std::memcpy(padded[1], group.right, bytes));
      }
      group.run<true>(rows, between);
      for (int i = 0; i < 2; ++i) {
        float scales[kPanelWidth];
        groups.read_scales(groups.index(outputs[i], groups.group_of(input + first)), kPanelWidth,
                           scales);
        for (int64_t at = i * kPanelWidth; at < rows * kPairWidth; at += kPairWidth) {
          const Floats before = input + first ? load(whole.sums + at) : Floats{};
          store(whole.sums + at, multiply_add(load(group_sums + at), load(scales), before));
        }
      }
    }
  }

  MBUILD_INLINE void write(const GemmTask& task, Finished& from, int64_t rows) const {
    for (; rows > 0 && from.row < from.end; --rows, ++from.row, from.sums += kPairWidth) {
      float* to = task.row(from.row) + from.column;
      for_each_vector(min_of(kPairWidth, task.outputs - from.column), [&](int64_t i, int count) {
        const int64_t output = task.first_output + from.column + i;
        task.write(to + i, weight_.dequantize(load(from.sums + i), output, count), count);
      });
    }
  }

  const Format weight_;
  const int64_t rows_, inputs_, depth_;
};

}  // namespace
}  // namespace mbuild
