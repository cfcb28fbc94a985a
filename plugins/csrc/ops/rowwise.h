// The ops that treat each row alone, and the sampler's reductions.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

void rotary_table(ThreadPool& pool, const Operands& in) {
  const int32_t* positions = in.step().positions;
  const Matrix out = in.matrix(0, in.width(0), false);
  const float* frequencies = in.floats(0, out.columns / 2);
  const float amplitude = in.attribute("amplitude");
  const int64_t half = out.columns / 2;
  for_each_row(pool, out, [&](int64_t row) {
    for (int64_t i = 0; i < half; ++i) {
      // The angle is rounded to float32, as it was in training.
      const float angle = static_cast<float>(positions[row]) * frequencies[i];
      out.row(row)[i] = cosf(angle) * amplitude;
      out.row(row)[half + i] = sinf(angle) * amplitude;
    }
  });
}

void grid_rotary_table(ThreadPool& pool, const Operands& in) {
  const Matrix coordinates = in.matrix(0, 2), out = in.matrix(1, in.width(1));
  const float* frequencies = in.floats(0, out.columns / 2);
  const int64_t half = out.columns / 2;
  for_each_row(pool, out, [&](int64_t row) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = coordinates.row(row)[i >= half / 2] * frequencies[i];
      out.row(row)[i] = cosf(angle);
      out.row(row)[half + i] = sinf(angle);
    }
  });
}

void add(const float* a, const float* b, int64_t size, float* out) {
  for_each_vector(size, [&](int64_t i, int count) {
    store(out + i, load(a + i, count) + load(b + i, count), count);
  });
}

void normalize(const float* x, int64_t size, const float* weight, float epsilon, float* out) {
  Floats squares{};
  for_each_vector(size, [&](int64_t i, int count) {
    const Floats v = load(x + i, count);
    squares = multiply_add(v, v, squares);
  });
  const float scale = 1 / sqrtf(sum_lanes(squares) / static_cast<float>(size) + epsilon);
  for_each_vector(size, [&](int64_t i, int count) {
    store(out + i, load(x + i, count) * scale * load(weight + i, count), count);
  });
}

void rms_norm(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, x.columns);
  const float* weight = in.floats(0, x.columns);
  const float epsilon = in.attribute("epsilon");
  for_each_row(pool, x, [&](int64_t row) {
    normalize(x.row(row), x.columns, weight, epsilon, out.row(row));
  });
}

void add_rms_norm(ThreadPool& pool, const Operands& in) {
  const int64_t width = in.width(0);
  const Matrix residual = in.matrix(0, width), x = in.matrix(1, width);
  const Matrix out = in.matrix(2, width), sum = in.matrix(3, width);
  const float* weight = in.floats(0, width);
  const float epsilon = in.attribute("epsilon");
  for_each_row(pool, x, [&](int64_t row) {
    add(residual.row(row), x.row(row), x.columns, sum.row(row));
    normalize(sum.row(row), x.columns, weight, epsilon, out.row(row));
  });
}

void bias_add(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, x.columns);
  const float* bias = in.floats(0, x.columns);
  for_each_row(pool, x, [&](int64_t row) { add(x.row(row), bias, x.columns, out.row(row)); });
}

void residual_add(ThreadPool& pool, const Operands& in) {
  const int64_t width = in.width(0);
  const Matrix residual = in.matrix(0, width), x = in.matrix(1, width), out = in.matrix(2, width);
  for_each_row(pool, x,
               [&](int64_t row) { add(residual.row(row), x.row(row), x.columns, out.row(row)); });
}

void concat(ThreadPool& pool, const Operands& in) {
  const Matrix left = in.matrix(0, in.width(0)), right = in.matrix(1, in.width(1));
  const Matrix out = in.matrix(2, left.columns + right.columns);
  for_each_row(pool, out, [&](int64_t row) {
    std::memcpy(out.row(row), left.row(row), left.columns * sizeof(float));
    std::memcpy(out.row(row) + left.columns, right.row(row), right.columns * sizeof(float));
  });
}

void gather_rows(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0), false), out = in.matrix(1, x.columns, true);
  const int32_t* rows = in.step().sample_rows;
  for_each_row(pool, out, [&](int64_t row) {
    std::memcpy(out.row(row), x.row(rows[row]), x.columns * sizeof(float));
  });
}

float max(const float* x, int64_t size) {
  Floats best = splat(-INFINITY);
  for_each_vector(
      size, [&](int64_t i, int count) { best = maximum(best, load(x + i, count, -INFINITY)); });
  return max_lanes(best);
}

double exp_sum(const float* x, int64_t size, float shift, float scale, float* out) {
  constexpr int64_t kRun = 1024;  // short float32 sums, so that the tail's mass is not rounded away
  double total = 0;
  for (int64_t first = 0; first < size; first += kRun) {
    Floats sum{};
    for_each_vector(min_of(kRun, size - first), [&](int64_t i, int count) {
      const Floats value = exp_nonpositive((load(x + first + i, count, -INFINITY) - shift) * scale);
      store(out + first + i, value, count);
      sum += value;
    });
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace
}  // namespace mbuild
