// The GEMMs and the experts, in every weight format.
#pragma once

#include "weights.h"

constexpr Format kFormats[] = {
    kBf16Format,
    {"Fp8", Codes::kFp8},
    {"BlockFp8", Codes::kFp8, Scale::kF32, 128},
    {"Int4", Codes::kInt4, Scale::kF16, 16},
    {"AsymmetricInt4", Codes::kInt4, Scale::kU8, 32, true},
    {"Int8", Codes::kInt8, Scale::kBf16, 0},
    {"AsymmetricInt8", Codes::kInt8, Scale::kF16, 16, true},
    {"Nvfp4", Codes::kE2m1, Scale::kFp8, 16},
};

// Returns the activations that a kernel multiplies by. Integer formats round them in blocks.
inline Table as_multiplied(const Harness& test, const Format& format, Table x) {
  if (!format.integer()) {
    if (test.rounds_to_bf16) {
      for (float& value : x.values) value = kBfloat16.round(value);
    }
    return x;
  }
  const int size = format.group_size == 16 ? 16 : 32;
  for (int row = 0; row < x.rows; ++row) {
    for (int first = 0; first < x.columns; first += size) {
      float *begin = x[row] + first, largest = 1e-30f;
      const float* end = first + size < x.columns ? begin + size : x[row + 1];
      for (float* at = begin; at < end; ++at) largest = std::fmax(largest, std::fabs(*at));
      for (float* at = begin; at < end; ++at) {
        *at = std::nearbyint(*at * (127 / largest)) * (largest / 127);
      }
    }
  }
  return x;
}

// Only float32's rounding may differ, which is relative to the terms and not to their sum.
struct Dot {
  Dot(const float* a, const float* b, int count) {
    for (int i = 0; i < count; ++i) {
      const double term = double(a[i]) * b[i];
      sum += term;
      tolerance += 2e-6 * __builtin_fabs(term);
    }
  }

  double sum = 0, tolerance = 0;
};

inline Table multiply(Harness& test, const Weight& weight, const Table& x, int threads,
                      bool gated) {
  Table out(x.rows, weight.values.rows / (1 + gated));
  Call call = weight.call("Gemm");
  if (gated) call.attributes.push_back({"gated", 1});
  test.run(call, {&x, &out}, threads);
  return out;
}

inline Table checked_gemm(Harness& test, const Weight& weight, const Table& x, bool gated = false) {
  const Table out = multiply(test, weight, x, 1, gated),
              seen = as_multiplied(test, weight.format, x);
  for (int row = 0; row < out.rows; ++row) {
    for (int i = 0; i < out.columns; ++i) {
      const Dot dot(seen[row], weight.values[i], x.columns);
      if (!gated) {
        test.expect_near(out[row][i], dot.sum, dot.tolerance);
        continue;
      }
      // SiLU's slope is at most 1.1.
      const Dot up(seen[row], weight.values[out.columns + i], x.columns);
      const double gate = dot.sum / (1 + std::exp(-dot.sum));
      test.expect_near(out[row][i], gate * up.sum,
                       1.1 * dot.tolerance * std::fabs(up.sum) + std::fabs(gate) * up.tolerance);
    }
  }
  return out;
}

inline void expect_same_in_batches(Harness& test, const Weight& weight, const Table& x,
                                   std::initializer_list<int> batches, bool gated = false) {
  const Table together = checked_gemm(test, weight, x, gated);
  for (const int rows : batches) {
    test.expect(
        multiply(test, weight, x.last(rows), 1 + rows % 3, gated).same_bits(together.last(rows)),
        "a row's bits depend on its batch or on the threads");
  }
}

inline void test_gemm(Harness& test, const Format& format) {
  checked_gemm(test, Weight(format, 1, 1), noise(1, 1, 0));
  // Every tile height, either side of each threshold for converting weights, and past one task.
  expect_same_in_batches(test, Weight(format, 83, 50), noise(42, 50, 1),
                         {1, 2, 3, 4, 5, 6, 7, 11, 18, 35});
  expect_same_in_batches(test, Weight(format, 17, 1061), noise(15, 1061, 2), {1, 5});
  expect_same_in_batches(test, Weight(format, 3, 9), noise(530, 9, 3), {1});
  expect_same_in_batches(test, Weight(format, 2 * 80, 37), noise(7, 37, 4), {2}, true);
}

// Every product has the largest magnitude and the same sign.
inline void test_largest_sums(Harness& test) {
  Weight weight({"Int8", Codes::kInt8, Scale::kU8, 32}, 16, 32);
  for (uint8_t& scale : weight.tensors[1]) scale = 1;
  Table ones(1, 16), x(8, 32);
  for (float& one : ones.values) one = 1;
  for (int i = 0; i < 8 * 32; ++i) x.values[i] = i / 32 % 2 ? 127 : -127;
  weight.tensors[2] = tensor_of(ones);
  for (const int code : {0, 255}) {
    for (uint8_t& each : weight.tensors[0]) each = code;
    for (float& value : weight.values.values) value = code - 128;
    expect_same_in_batches(test, weight, x, {2});
  }
}

// Each output has one input, so that a small code's error cannot hide beside a large code.
inline void test_every_fp8_code(Harness& test) {
  Weight weight({"Fp8Static", Codes::kFp8}, 256, 1);
  Table ones(1, 256);
  for (int code = 0; code < 256; ++code) {
    const int finite = code % 128 == 127 ? 0 : code;
    weight.tensors[0][code / 16 * 64 + code % 16 * 2] = finite;
    weight.values[code][0] = kE4m3.decode(finite);
    ones[0][code] = 1;
  }
  weight.tensors[1] = tensor_of(ones);
  expect_same_in_batches(test, weight, noise(41, 1, 0), {1});
}

// An expert's gated activations come from a GEMM that is checked here too. The reference would
// round its own differently, now and then, before the second GEMM.
inline void test_experts(Harness& test, const Format& format) {
  constexpr int kExperts = 4, kChosen = 2, kHidden = 48, kWidth = 16;
  constexpr double kScale = 1.5;
  const int tokens = format.codes == Codes::kBf16 ? 140 : 11;  // 140 take more than one wave
  const Table x = noise(tokens, kHidden, 5);
  Table logits = noise(tokens, kExperts, 6);
  for (int token = 0; token < tokens; ++token) logits[token][1] = -9;  // nobody chooses this one

  const Weight down(format, kExperts * kHidden, kWidth);
  Call call = Weight(format, kExperts * 2 * kWidth, kHidden).call("Experts");
  for (const Tensor& tensor : down.tensors) call.weights.push_back(tensor);
  call.attributes.push_back({"chosen", kChosen});
  call.attributes.push_back({"expert_size", kWidth});
  call.attributes.push_back({"routed_scale", kScale});
  Table out(tokens, kHidden), alone(1, kHidden);
  test.run(call, {&x, &logits, &out}, 3);
  const Table last_x = x.last(1), last_logits = logits.last(1);

  std::vector<Table> gated;
  for (int expert = 0; expert < kExperts; ++expert) {
    const Weight own(format, 2 * kWidth, kHidden, expert * 2 * kWidth);
    gated.push_back(expert == 1 ? x
                                : as_multiplied(test, format, checked_gemm(test, own, x, true)));
  }
  test.run(call, {&last_x, &last_logits, &alone});
  test.expect(alone.same_bits(out.last(1)), "a token's bits depend on its batch");

  for (int token = 0; token < tokens; ++token) {
    double shares[kExperts], total = 0;
    for (int expert = 0; expert < kExperts; ++expert) {
      int better = 0;
      for (int other = 0; other < kExperts; ++other)
        better += logits[token][other] > logits[token][expert];
      total += shares[expert] = better < kChosen ? std::exp(double(logits[token][expert])) : 0;
    }
    for (int i = 0; i < kHidden; ++i) {
      double sum = 0, tolerance = 0;
      for (int expert = 0; expert < kExperts; ++expert) {
        if (shares[expert] == 0) continue;
        const Dot dot(gated[expert][token], down.values[expert * kHidden + i], kWidth);
        sum += dot.sum * kScale * shares[expert] / total;
        tolerance += dot.tolerance * kScale * shares[expert] / total;
      }
      test.expect_near(out[token][i], sum, tolerance);
    }
  }
}

inline void test_gemms_and_experts(Harness& test) {
  for (const Format& format : kFormats) {
    test_gemm(test, format);
    test_experts(test, format);
  }
  test_largest_sums(test);
  test_every_fp8_code(test);
}
