// The integer primitives of NEON, which multiplies signed bytes by signed bytes.
#pragma once

#include "isa/neon.h"

namespace mbuild {
namespace {
constexpr int kRegisters = 32;
constexpr bool kSumsIn16Bits = false, kSignedWeights = true;
}  // namespace
}  // namespace mbuild

#include "ops/integer/codes.h"

namespace mbuild {
namespace {

MBUILD_INLINE Bytes look_up_nibbles(const uint8_t* table, Bytes nibbles) {
  return vqtbl1q_u8(vld1q_u8(table), nibbles);
}

// Both are assembly so that GCC keeps a tile's instructions in order, and its sums in registers.
#if defined(__ARM_FEATURE_DOTPROD)
// Every lane of `x` holds the same four bytes.
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(((Ints)x)[0]));
  return sums;
}
#else
// Two products add up to at most 2 * 128 * 127, which fits 16 bits.
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums) {
  Ints low, high;
  asm volatile(
      "smull %1.8h, %3.8b, %4.8b\n"
      "smull2 %2.8h, %3.16b, %4.16b\n"
      "addp %1.8h, %1.8h, %2.8h\n"
      "sadalp %0.4s, %1.8h"
      : "+w"(sums), "=&w"(low), "=&w"(high)
      : "w"(weights), "w"(x));
  return sums;
}
#endif

MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x) { return dot_bytes(weights, x, Ints{}); }
MBUILD_INLINE Ints finish_dots(Ints sums, int factor) { return sums * factor; }

}  // namespace
}  // namespace mbuild
