// Vector helpers at the width of the including instruction set, which defines MBUILD_LANES.
//
// All of ops/ has internal linkage and uses no containers, so that the linker can never hand one
// instruction set's code to a caller from another.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(MBUILD_QUICK_BUILD)  // for kernels that only tests run, which then compile much sooner
#define MBUILD_INLINE inline
#define MBUILD_UNROLLED for
#else
#define MBUILD_INLINE inline __attribute__((always_inline))
#define MBUILD_UNROLLED _Pragma("GCC unroll 16") for
#endif

namespace mbuild {
namespace {

constexpr int kLanes = MBUILD_LANES;
constexpr int kCacheLine = 64;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

// a * b + c. Nothing else is fused (-ffp-contract=off), so every instantiation rounds alike.
MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t min_of(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max_of(int64_t a, int64_t b) { return a > b ? a : b; }

MBUILD_INLINE Floats splat(float x) { return x - Floats{}; }
MBUILD_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <class Vector>
MBUILD_INLINE Vector load_as(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

MBUILD_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
MBUILD_INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

MBUILD_INLINE Floats load(const float* from, int count, float fill = 0) {
  if (count == kLanes) return load(from);
  Floats v = splat(fill);
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

MBUILD_INLINE void store(float* to, Floats v, int count) {
  std::memcpy(to, &v, count * sizeof(float));
}

// Calls body(index, count) for whole vectors, then once for what remains.
template <class Body>
MBUILD_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, static_cast<int>(size - i));
}

template <int N>
using Count = std::integral_constant<int, N>;

// Calls body(Count<rows>), for 1 <= rows <= MaxRows.
template <int MaxRows, class Body>
MBUILD_INLINE void with_rows(int64_t rows, const Body& body) {
  if (rows == MaxRows) return body(Count<MaxRows>{});
  if constexpr (MaxRows > 1) with_rows<MaxRows - 1>(rows, body);
}

constexpr int kL1 = 3, kL2 = 2;

// Returns an address that may lie past the allocation, and so serves only for prefetching.
MBUILD_INLINE const void* past(const void* base, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

// The range may lie past the allocation, since prefetches never fault.
template <int Level = kL1>
MBUILD_INLINE void prefetch_bytes(const void* base, int64_t offset, int64_t bytes) {
#pragma GCC unroll 4
  for (int64_t line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(past(base, offset + line), 0, Level);
  }
  // Without this, GCC takes a lambda that only prefetches for dead code, and drops its calls.
  asm volatile("");
}

MBUILD_INLINE void request_floats(const float* first, int64_t count) {
  prefetch_bytes(first, 0, count * sizeof(float));
}

// Returns a vector whose first lane combines all of the lanes of `v`.
template <int Half = kLanes / 2, class Vector, class Combine>
MBUILD_INLINE Vector across_lanes(Vector v, const Combine& combine) {
  const Vector swapped = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(v, v, (Lane ^ Half)...);
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (Half > 1) return across_lanes<Half / 2>(combine(v, swapped), combine);
  return combine(v, swapped);
}

MBUILD_INLINE float sum_lanes(Floats v) {
  return across_lanes(v, [](Floats a, Floats b) { return a + b; })[0];
}

MBUILD_INLINE float max_lanes(Floats v) {
  return across_lanes(v, [](Floats a, Floats b) { return maximum(a, b); })[0];
}

// For x <= 0. It is exactly 1 at 0, and exactly 0 below -87.
MBUILD_INLINE Floats exp_nonpositive(Floats x) {
  // Adding 1.5 * 2^23 leaves n = round(x / ln 2) in the low mantissa bits.
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(12582912.0f));
  const Floats n = shifted - 12582912.0f;
  // ln 2 in two parts, the first exact in few bits, so that r = x - n ln 2 loses nothing.
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  MBUILD_UNROLLED(float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

MBUILD_INLINE float to_float(Bf16 x) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(x) << 16);
}

// Rounds to nearest, ties to even.
MBUILD_INLINE Bf16 to_bf16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return static_cast<Bf16>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// Rounds to nearest, ties to even, and saturates.
MBUILD_INLINE Fp8 to_fp8(float x) {
  const float magnitude = fabsf(x) < 448 ? fabsf(x) : 448;
  const uint32_t bits = __builtin_bit_cast(uint32_t, magnitude);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // At 2^14, float32 counts in FP8's subnormal steps of 2^-9.
  const uint32_t subnormal = __builtin_bit_cast(uint32_t, magnitude + 0x1p14f) - 0x46800000;
  return static_cast<Fp8>((magnitude < 0x1p-6f ? subnormal : normal) | (x < 0 ? 0x80 : 0));
}

// Calls body(row) for every row, in tasks large enough to be worth handing to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, Matrix shape, const Body& body) {
  constexpr int64_t kElementsPerTask = 8192;
  const int64_t rows_per_task = ceil_div(kElementsPerTask, shape.columns);
  pool.parallel_for(ceil_div(shape.rows, rows_per_task), [&](int64_t task, int) {
    const int64_t end = min_of(shape.rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) body(row);
  });
}

}  // namespace
}  // namespace mbuild
