// One query's running softmax, which every attention op shares. Scores are in powers of two.
//
// A masked key adds exactly zero, so a row's bits do not depend on which rows share its tile.
#pragma once

#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kBlockPages = 8;
constexpr int kBlockKeys = kBlockPages * kPageTokens;
constexpr float kLog2E = 1.44269504f;

// One head of one token. Its size is an odd number of cache lines, to spread queries over L1.
struct alignas(kCacheLine) Query {
  Operand operands[kMaxKeyDim + kCacheLine / sizeof(Operand)];
  float weighted[kMaxKeyDim];
  alignas(kCacheLine) Floats total;
  alignas(kCacheLine) float peak;  // Weights are relative to this score.
  int32_t first_key, last_key;
};
static_assert(sizeof(Query) / kCacheLine % 2 == 1);
constexpr int kQueryOperands = sizeof(Query) / sizeof(Operand);
constexpr int kQueryFloats = sizeof(Query) / sizeof(float);
// It is finite, so that a wholly masked block rescales by 2^0.
constexpr float kNoPeak = -3e38f;

// A head's keys in a page are one panel (16 tokens as outputs, the channels as inputs). Its values
// are a panel for each 16 channels (those as outputs, 16 tokens as inputs).
template <class Cache>
struct KeyBlock {
  int32_t first_key, pages;
  const Cache *keys[kBlockPages], *values[kBlockPages];
  // The keys and values of the block that comes next, for prefetching.
  const Cache* next_keys[kBlockPages];
  int64_t page_bytes;
};

MBUILD_INLINE void rotate(const float* x, const float* rotary, int64_t dim, float* out) {
  const int64_t half = dim / 2;
  for_each_vector(half, [&](int64_t i, int count) {
    const Floats cos = load(rotary + i, count), sin = load(rotary + half + i, count);
    const Floats low = load(x + i, count), high = load(x + half + i, count);
    store(out + i, low * cos - high * sin, count);
    store(out + half + i, high * cos + low * sin, count);
  });
}

// 2^x, as precisely as an operand holds it. It is exactly 1 at 0, and exactly 0 below -100.
MBUILD_INLINE Floats power_of_two(Floats x) {
  const auto series = [](Floats r) __attribute__((always_inline)) {
    const auto horner = [r](float highest, auto... terms) __attribute__((always_inline)) {
      Floats sum = splat(highest);
      return ((sum = multiply_add(sum, r, splat(terms))), ...);
    };
    if constexpr (sizeof(Operand) == 2) return horner(0.055008959f, 0.242211375f, 0.69328297f, 1);
    return horner(1.32647423e-3f, 9.67151798e-3f, 0.0555073376f, 0.24022242f, 0.693146978f, 1);
  };
#if defined(__AVX512DQ__)
  const Floats r = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), series(r), x - r);
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  const Floats shifted = x + kRounder;
  return x < -100.0f ? Floats{} : series(x - (shifted - kRounder)) * (Floats)((Words)shifted << 23);
#endif
}

MBUILD_INLINE bool any_above(Floats x, float limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
#elif defined(__AVX__) && MBUILD_LANES == 8
  return _mm256_movemask_ps((Floats)(x > limit));
#else
  return max_lanes(x) > limit;
#endif
}

// Makes a larger score the query's peak, and rescales what it has summed.
void raise_peak(Query& query, float peak, int64_t value_dim) {
  if (query.peak != kNoPeak) {
    const Floats decay = power_of_two(splat(query.peak - peak));
    for (int64_t i = 0; i < value_dim; i += kLanes) {
      store(query.weighted + i, load(query.weighted + i) * decay);
    }
    query.total *= decay;
  }
  query.peak = peak;
}

// Turns the scores of `count` keys into weights.
__attribute__((noinline)) void weigh(Query& query, int32_t first_key, int64_t count,
                                     int64_t value_dim, float* scores, Operand* weights) {
  for (int64_t i = 0; i < min_of(count, query.first_key - first_key); ++i) scores[i] = -INFINITY;
  for (int64_t i = query.last_key + 1 - first_key; i < count; ++i) scores[i] = -INFINITY;

  // The peak may lag a little behind the largest score, so that it seldom has to move.
  constexpr float kSlack = 8;
  Floats peaks = load(scores);
  for (int64_t i = kLanes; i < count; i += kLanes) peaks = maximum(peaks, load(scores + i));
  if (any_above(peaks, query.peak + kSlack)) raise_peak(query, max_lanes(peaks), value_dim);

  const float peak = query.peak;
  Floats total = query.total;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weight = power_of_two(load(scores + i) - peak);
    store_operands(weights + i, weight);
    total += weight;
  }
  query.total = total;
}

}  // namespace
}  // namespace mbuild
