// The integer primitives of AVX2 and AVX-512. The includer provides the intrinsics, and defines
// MBUILD_VNNI as 1 if `vpdpbusd` is among them.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
constexpr bool kSumsIn16Bits = !MBUILD_VNNI, kSignedWeights = false;
}  // namespace
}  // namespace mbuild

#include "ops/integer/codes.h"

namespace mbuild {
namespace {

#if MBUILD_LANES == 16
using Register = __m512i;
#define MBUILD_INTRINSIC(name) _mm512_##name
#else
using Register = __m256i;
#define MBUILD_INTRINSIC(name) _mm256_##name
#endif

MBUILD_INLINE Bytes look_up_nibbles(const uint8_t* table, Bytes nibbles) {
  Words in_each_quarter;
  MBUILD_UNROLLED(int i = 0; i < kLanes; ++i) {
    in_each_quarter[i] = load_as<uint32_t>(table + i % 4 * 4);
  }
  return (Bytes)MBUILD_INTRINSIC(shuffle_epi8)((Register)in_each_quarter, (Register)nibbles);
}

// Without this, GCC 12 regroups a tile's additions, and then runs out of registers.
MBUILD_INLINE Ints in_order(Ints x) {
#if defined(__AVX512F__) || MBUILD_LANES == 8
  asm volatile("" : "+v"(x));
#endif
  return x;
}

#if MBUILD_VNNI
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums) {
  return in_order(
      (Ints)MBUILD_INTRINSIC(dpbusd_epi32)((Register)sums, (Register)weights, (Register)x));
}
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x) { return dot_bytes(weights, x, Ints{}); }
MBUILD_INLINE Ints finish_dots(Ints sums, int factor) { return sums * factor; }
#else
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x) {
  return in_order((Ints)MBUILD_INTRINSIC(maddubs_epi16)((Register)weights, (Register)x));
}
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums) {
  return in_order(
      (Ints)MBUILD_INTRINSIC(add_epi16)((Register)sums, (Register)dot_bytes(weights, x)));
}
MBUILD_INLINE Ints finish_dots(Ints sums, int factor) {
  return (Ints)MBUILD_INTRINSIC(madd_epi16)((Register)sums, MBUILD_INTRINSIC(set1_epi16)(factor));
}
#endif

}  // namespace
}  // namespace mbuild
