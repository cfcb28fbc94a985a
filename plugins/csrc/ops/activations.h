// The activation functions, alone and in gated linear units.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

MBUILD_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

MBUILD_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

// GELU's tanh approximation. (1 + tanh(y)) / 2 is sigmoid(2y).
MBUILD_INLINE Floats tanh_gelu(Floats x) {
  return x * sigmoid(1.59576912f * x * multiply_add(0.044715f * x, x, splat(1)));
}

// Exact GELU, with erfc from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
MBUILD_INLINE Floats gelu(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.70710678f;
  const Floats t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  MBUILD_UNROLLED(float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Floats tail = 0.5f * t * series * exp_nonpositive(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

template <Floats (*kActivation)(Floats)>
void glu(ThreadPool& pool, const Operands& in) {
  const Matrix gate_up = in.matrix(0, in.width(0)), out = in.matrix(1, gate_up.columns / 2);
  for_each_row(pool, out, [&](int64_t row) {
    const float* gates = gate_up.row(row);
    const float* ups = gates + out.columns;
    float* to = out.row(row);
    for_each_vector(out.columns, [&](int64_t i, int count) {
      store(to + i, kActivation(load(gates + i, count)) * load(ups + i, count), count);
    });
  });
}

template <Floats (*kActivation)(Floats)>
void activate(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, x.columns);
  for_each_row(pool, x, [&](int64_t row) {
    for_each_vector(x.columns, [&](int64_t i, int count) {
      store(out.row(row) + i, kActivation(load(x.row(row) + i, count)), count);
    });
  });
}

}  // namespace
}  // namespace mbuild
