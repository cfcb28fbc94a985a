// The ops that treat each row alone, and the sampler's reductions.
#pragma once

#include "attention.h"
#include "check.h"

// The width is no multiple of a vector, and the rows make more than one task.
constexpr int kRows = 63, kWidth = 133;

// Compares each element with expected(row, column).
template <class Expected>
void expect_rows(const Harness& test, const Table& out, const Expected& expected) {
  for (int row = 0; row < out.rows; ++row) {
    for (int i = 0; i < out.columns; ++i) {
      const double value = expected(row, i);
      test.expect_near(out[row][i], value, 1e-5 * (1 + std::fabs(value)));
    }
  }
}

inline Table run_rows(Harness& test, const Call& call, const Table& x, int width) {
  Table out(x.rows, width), alone(1, width);
  const Table last = x.last(1);
  test.run(call, {&x, &out}, 2);
  test.run(call, {&last, &alone});
  test.expect(alone.same_bits(out.last(1)), "a row's bits depend on its batch");
  return out;
}

inline void test_activations(Harness& test) {
  struct Activation {
    const char *alone, *gated;
    double (*function)(double);
  };
  constexpr Activation kActivations[] = {
      {"Silu", "SwiGlu", [](double x) { return x / (1 + std::exp(-x)); }},
      {"ErfGelu", "GeGlu", [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2)); }},
      {"TanhGelu", "TanhGeGlu", [](double x) {
         return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
       }}};
  Table gates = noise(5, kWidth, 13, 6);
  for (int i = 0; i < kWidth; ++i) gates[0][i] *= 30;  // where a naive sigmoid overflows
  const Table ups = noise(5, kWidth, 14);
  for (const Activation& each : kActivations) {
    expect_rows(test, run_rows(test, {each.alone}, gates, kWidth),
                [&](int row, int i) { return each.function(gates[row][i]); });
    expect_rows(test, run_rows(test, {each.gated}, beside(gates, ups), kWidth),
                [&](int row, int i) { return each.function(gates[row][i]) * ups[row][i]; });
  }
}

inline void test_norms_and_sums(Harness& test) {
  const Table x = noise(kRows, kWidth, 15), y = noise(kRows, kWidth, 16),
              weight = noise(1, kWidth, 17);
  const auto expect_norm = [&](const Table& out, const Table& in) {
    double rms[kRows];
    for (int row = 0; row < kRows; ++row)
      rms[row] = std::sqrt(Dot(in[row], in[row], kWidth).sum / kWidth + 0.1);
    expect_rows(test, out, [&](int row, int i) { return in[row][i] / rms[row] * weight[0][i]; });
  };
  expect_norm(run_rows(test, {"RmsNorm", {tensor_of(weight)}, {{"epsilon", 0.1}}}, x, kWidth), x);
  expect_rows(test, run_rows(test, {"BiasAdd", {tensor_of(weight)}}, x, kWidth),
              [&](int row, int i) { return x[row][i] + weight[0][i]; });

  Table sum(kRows, kWidth), fused_sum = sum, normed = sum, both(kRows, 2 * kWidth);
  test.run({"ResidualAdd"}, {&x, &y, &sum}, 2);
  expect_rows(test, sum, [&](int row, int i) { return x[row][i] + y[row][i]; });
  test.run({"AddRmsNorm", {tensor_of(weight)}, {{"epsilon", 0.1}}}, {&x, &y, &normed, &fused_sum},
           2);
  test.expect(fused_sum.same_bits(sum), "the sum is wrong");
  expect_norm(normed, sum);
  test.run({"Concat"}, {&x, &y, &both}, 2);
  test.expect(both.same_bits(beside(x, y)), "the columns are wrong");
}

inline void test_lookups(Harness& test) {
  constexpr int kVocabulary = 37;
  const int32_t tokens[] = {36, 0, 17, mbuild::kImageToken + 1}, sample_rows[] = {3, 1};
  const Table images = noise(4, kWidth, 18);
  mbuild::StepContext step{kVocabulary, {}};
  step.tokens = tokens;
  step.sample_rows = sample_rows;
  for (const Format& format :
       {Format{"", Codes::kBf16}, Format{"Int8", Codes::kInt8, Scale::kU8, 32}}) {
    const Weight table(format, kVocabulary, kWidth);
    const auto expected = [&](int row, int i) {
      return row < 3 ? table.values[tokens[row]][i] : images[1][i];
    };
    Table text(3, kWidth), mixed(4, kWidth);
    test.run(table.call("Embedding"), {&text}, 1, &step);
    expect_rows(test, text, expected);
    test.run(table.call("EmbeddingWithImages"), {&images, &mixed}, 1, &step);
    expect_rows(test, mixed, expected);
  }
  Table sampled(2, kWidth);
  test.run({"GatherRows"}, {&images, &sampled}, 1, &step);
  expect_rows(test, sampled, [&](int row, int i) { return images[sample_rows[row]][i]; });
}

inline void test_rotary_tables(Harness& test) {
  constexpr int kHalf = 10;
  const int32_t positions[] = {0, 5, 900};
  const Table frequencies = noise(1, kHalf, 19), grid = noise(3, 2, 20, 50);
  const auto wave = [&](float position, int i) {
    const double angle = position * frequencies[0][i % kHalf];
    return i < kHalf ? std::cos(angle) : std::sin(angle);
  };
  mbuild::StepContext step{0, {}};
  step.cache.head_dim = 2 * kHalf;
  step.positions = positions;
  Table out(3, 2 * kHalf);
  test.run({"RotaryTable", {tensor_of(frequencies)}, {{"amplitude", 1.4}}}, {&out}, 1, &step);
  expect_rows(test, out, [&](int row, int i) { return 1.4 * wave(positions[row], i); });
  expect_rows(test, run_rows(test, {"GridRotaryTable", {tensor_of(frequencies)}}, grid, 2 * kHalf),
              [&](int row, int i) { return wave(grid[row][i % kHalf >= kHalf / 2], i); });
}

inline void test_reductions(const Harness& test) {
  const Table logits = noise(1, 1031, 21, 30);
  float largest = -INFINITY;
  for (const float logit : logits.values) largest = std::fmax(largest, logit);
  CHECK(test.kernels.max(logits[0], logits.columns) == largest);

  Table out(1, logits.columns);
  const double total = test.kernels.exp_sum(logits[0], logits.columns, largest, 0.5f, out[0]);
  double expected = 0;
  for (int i = 0; i < logits.columns; ++i) {
    const double value = std::exp((logits[0][i] - largest) * 0.5);
    CHECK(std::fabs(out[0][i] / value - 1) < 1e-5);
    expected += value;
  }
  CHECK(std::fabs(total / expected - 1) < 1e-5);
}

inline void test_rows(Harness& test) {
  test_activations(test);
  test_norms_and_sums(test);
  test_lookups(test);
  test_rotary_tables(test);
  test_reductions(test);
}
