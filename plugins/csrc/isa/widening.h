// Loads kLanes narrow values into a whole vector. GCC 12's own conversions take several
// instructions where the processor has one.
#pragma once

#if defined(__AVX512F__) || (defined(__AVX2__) && MBUILD_LANES == 8)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ops/vector.h"

namespace mbuild {
namespace {

#if defined(__AVX512F__)
// The unmasked forms of these make GCC 12 warn.
MBUILD_INLINE Ints load_widened(const uint8_t* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load_as<__m128i>(from));
}
MBUILD_INLINE Ints load_widened(const uint16_t* from) {
  return (Ints)_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(from));
}
MBUILD_INLINE Floats load_float16(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
}
#elif defined(__AVX2__) && MBUILD_LANES == 8
MBUILD_INLINE Ints load_widened(const uint8_t* from) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
}
MBUILD_INLINE Ints load_widened(const uint16_t* from) {
  return (Ints)_mm256_cvtepu16_epi32(load_as<__m128i>(from));
}
MBUILD_INLINE Floats load_float16(const uint16_t* from) {
  return _mm256_cvtph_ps(load_as<__m128i>(from));
}
#elif defined(__aarch64__)
MBUILD_INLINE Ints load_widened(const uint8_t* from) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(load_as<uint32_t>(from)))));
}
MBUILD_INLINE Ints load_widened(const uint16_t* from) { return (Ints)vmovl_u16(vld1_u16(from)); }
MBUILD_INLINE Floats load_float16(const uint16_t* from) {
  return vcvt_f32_f16((float16x4_t)vld1_u16(from));
}
#else
template <class Narrow>
MBUILD_INLINE Ints load_widened(const Narrow* from) {
  Ints wide;
  MBUILD_UNROLLED(int i = 0; i < kLanes; ++i) wide[i] = from[i];
  return wide;
}
// Moved into a float32's sign, exponent and mantissa, a finite float16 reads as its value / 2^112.
MBUILD_INLINE Floats load_float16(const uint16_t* from) {
  const Ints high = (Ints)((Words)load_widened(from) << 16);
  return (Floats)((Words)(high >> 3) & 0x8fffe000) * 0x1p112f;
}
#endif

}  // namespace
}  // namespace mbuild
