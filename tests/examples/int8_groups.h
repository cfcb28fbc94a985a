// The CPU kernel of the example weight format in int8_groups.py. It is written for clarity only.
#pragma once

#include "ops/panels.h"

namespace mbuild {
namespace {

void int8_groups_gemm(ThreadPool& pool, const Operands& in) {
  constexpr int64_t kGroupSize = 4;
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, in.width(1));
  const Panels<int8_t> codes(in, out.columns, x.columns);
  const int64_t groups = x.columns / kGroupSize;
  const float* scales = in.floats(1, out.columns * groups);
  for_each_row(pool, out, [&](int64_t row) {
    for (int64_t output = 0; output < out.columns; ++output) {
      float sum = 0;
      for (int64_t i = 0; i < x.columns; ++i) {
        sum += x.row(row)[i] * codes.at(output, i) * scales[output * groups + i / kGroupSize];
      }
      out.row(row)[output] = sum;
    }
  });
}

}  // namespace
}  // namespace mbuild
