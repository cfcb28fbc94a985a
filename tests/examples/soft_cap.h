// The CPU kernel of the example op in soft_cap.py.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

void soft_cap(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, x.columns);
  const float cap = in.attribute("cap");
  for_each_row(pool, x, [&](int64_t row) {
    for (int64_t i = 0; i < x.columns; ++i) out.row(row)[i] = cap * tanhf(x.row(row)[i] / cap);
  });
}

}  // namespace
}  // namespace mbuild
