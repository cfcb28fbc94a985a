// The integer primitives with no intrinsics. They multiply in 16-bit lanes, as AVX2 does.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {
constexpr int kRegisters = 16;
constexpr bool kSumsIn16Bits = true, kSignedWeights = false;
}  // namespace
}  // namespace mbuild

#include "ops/integer/codes.h"

namespace mbuild {
namespace {

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kLanes * 4)));

MBUILD_INLINE Bytes look_up_nibbles(const uint8_t* table, Bytes nibbles) {
  for (size_t i = 0; i < sizeof nibbles; ++i) nibbles[i] = table[nibbles[i]];
  return nibbles;
}

MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x) {
  const Shorts even = (Shorts)((UnsignedShorts)x << 8) >> 8, odd = (Shorts)x >> 8;
  return (Ints)(((Shorts)weights & 0xff) * even + ((Shorts)weights >> 8) * odd);
}

MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums) {
  return (Ints)((Shorts)sums + (Shorts)dot_bytes(weights, x));
}

MBUILD_INLINE Ints finish_dots(Ints sums, int factor) {
  return (((Ints)((Words)sums << 16) >> 16) + (sums >> 16)) * factor;
}

}  // namespace
}  // namespace mbuild
