// What every GEMM kernel shares: the problem that it solves, and how that is cut into tasks.
#pragma once

#include "ops/activations.h"

namespace mbuild {
namespace {

// The rows of a matrix, in their own order or in the one that `order` lists.
struct Rows {
  float* data;
  int64_t stride;
  const int32_t* order = nullptr;

  float* row(int64_t index) const { return data + (order ? order[index] : index) * stride; }
};

// Rows that meet the same part of the weight, such as the tokens that chose one expert.
struct Segment {
  int64_t first_row, rows, first_output;
};

// In each segment, out = x * weight[first_output : first_output + outputs]^T.
struct GemmProblem {
  int64_t inputs, outputs;
  int64_t weight_outputs;  // of the whole weight
  bool gated;              // a segment has twice the outputs, and `out` is their SwiGLU
  Rows x, out;
  List<Segment> segments;  // They follow one another from row 0, and each starts at a panel.

  int64_t rows() const {
    if (segments.size == 0) return 0;
    return segments.items[segments.size - 1].first_row + segments.items[segments.size - 1].rows;
  }
};

// Solves a problem in one weight format, whose tensors are the first weights of `in`.
// It checks them even if the problem has no segment.
using Multiply = void (*)(ThreadPool&, const Operands& in, const GemmProblem&);

struct GemmTask {
  int64_t first_row, rows;
  int64_t first_output, outputs;  // in the weight
  int64_t next_output;            // where the thread is likely to go on, for prefetching
  Rows out;
  bool holds_gates;  // `out` holds the gates of these outputs

  float* row(int64_t index) const { return out.row(first_row + index); }

  MBUILD_INLINE void write(float* to, Floats value, int count) const {
    store(to, holds_gates ? silu(load(to, count)) * value : value, count);
  }
};

// The narrowest task.
constexpr int kTaskWidth = 4 * kPanelWidth;

// A kernel first converts every row of x to its operands, and then runs tasks on those.
class GemmKernel {
 public:
  struct Limits {
    size_t operand_bytes, workspace_bytes;
    int64_t tile_rows, task_rows, task_outputs;
  };

  virtual Limits limits(int64_t longest_segment) const = 0;
  virtual void convert_row(const float* from, int64_t row) const = 0;
  virtual void run_task(const GemmTask& task, void* workspace) const = 0;

  void run(ThreadPool& pool, const GemmProblem& problem) {
    if (problem.segments.size == 0) return;
    const Segment* segments = problem.segments.items;
    int64_t longest = 0;
    for (size_t i = 0; i < problem.segments.size; ++i) longest = max_of(longest, segments[i].rows);
    const Limits limit = limits(longest);

    // Both kinds of block shrink until every thread has as much to do as the others.
    int64_t columns = ceil_div(problem.outputs, limit.task_outputs);
    const int64_t largest_blocks = problem.segments.size * ceil_div(longest, limit.task_rows);
    if (largest_blocks * columns % pool.size()) columns = round_up(columns, pool.size());
    const int64_t width =
        max_of(kTaskWidth, round_up(ceil_div(problem.outputs, columns), 2 * kPanelWidth));
    columns = ceil_div(problem.outputs, width);
    const int64_t height = min_of(
        limit.task_rows, ceil_div(longest, ceil_div(pool.size(), problem.segments.size * columns)));

    const size_t operand_bytes = round_up(limit.operand_bytes, kCacheLine);
    const size_t most_blocks = problem.segments.size * ceil_div(longest, height);
    operands_ =
        static_cast<std::byte*>(pool.shared_scratch(operand_bytes + most_blocks * sizeof(Segment)));
    Segment* blocks = reinterpret_cast<Segment*>(operands_ + operand_bytes);
    int64_t count = 0;
    for (size_t i = 0; i < problem.segments.size; ++i) {
      const auto [first, rows, output] = segments[i];
      const int64_t step = round_up(ceil_div(rows, ceil_div(rows, height)), limit.tile_rows);
      for (int64_t row = 0; row < rows; row += step) {
        blocks[count++] = {first + row, min_of(step, rows - row), output};
      }
    }

    for_each_row(pool, {nullptr, problem.rows(), problem.inputs},
                 [&](int64_t row) { convert_row(problem.x.row(row), row); });
    pool.reserve_thread_scratch(limit.workspace_bytes);
    pool.parallel_for(count * columns, [&](int64_t index, int thread) {
      const Segment& block = blocks[index / columns];
      const int64_t column = index % columns * width, next = min_of(index + 1, count * columns - 1);
      GemmTask task{.first_row = block.first_row,
                    .rows = block.rows,
                    .first_output = block.first_output + column,
                    .outputs = min_of(width, problem.outputs - column),
                    .next_output = blocks[next / columns].first_output + next % columns * width,
                    .out = {problem.out.data + column, problem.out.stride, problem.out.order},
                    .holds_gates = false};
      if (problem.gated) {
        GemmTask gates = task;
        gates.next_output = task.first_output += problem.outputs;
        task.holds_gates = true;
        run_task(gates, pool.thread_scratch(thread));
      }
      run_task(task, pool.thread_scratch(thread));
    });
  }

 protected:
  std::byte* operands_ = nullptr;
};

// out = x * weight^T. With the attribute `gated`, out is the SwiGLU of that.
template <Multiply kMultiply>
void gemm(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, in.width(1));
  const bool gated = in.has_attribute("gated");
  in.require(!gated || out.columns % kPanelWidth == 0, "the gates do not fill whole panels");
  const Segment all{0, x.rows, 0};
  kMultiply(pool, in,
            {.inputs = x.columns,
             .outputs = out.columns,
             .weight_outputs = gated ? 2 * out.columns : out.columns,
             .gated = gated,
             .x = {x.data, x.columns},
             .out = {out.data, out.columns},
             .segments = {&all, x.rows > 0}});
}

}  // namespace
}  // namespace mbuild
