// Tile primitives for AVX-512 BF16 with VBMI: activations are rounded to BF16, sums stay float32.
// The includer provides the intrinsics: the processor's, or the tests' emulation of them.
#pragma once

#define MBUILD_LANES 16
#include "ops/vector.h"

namespace mbuild {
namespace {

using Operand = Bf16;
using OperandVector = __m512i;
constexpr int kSliceDepth = 2;

// Of 32 registers, 6 rows of 4 panels take 24 for sums, 4 for weights and 1 for a broadcast: 10
// loads feed 24 dot products. FP8 needs 4 more for its tables and holds two slices at once.
constexpr int kTileRows = 6;
constexpr int tile_panels(int rows, bool fp8) { return fp8 && rows > 3 ? 2 : 4; }
// This size was measured on Zen 5.
constexpr int kMaxBlockRows = 264;
constexpr int upcast_from_rows(bool /*fp8*/) { return 13; }
constexpr float kFp8Gain = 1;

MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MBUILD_INLINE Floats dot_add(__m512i a, __m512i b, Floats sum) {
#if defined(__AVX512BF16__)
  // With the intrinsic, GCC 12 moves a full tile's sums between registers.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
}

MBUILD_INLINE void store_operands(Bf16* to, Floats v) {
  const __m256bh rounded = _mm512_cvtneps_pbh(v);
  std::memcpy(to, &rounded, sizeof rounded);
}

MBUILD_INLINE __m512i broadcast_slice(const Bf16* from) {
  return _mm512_set1_epi32(load_as<int32_t>(from));
}

MBUILD_INLINE __m512i load_slice(const Bf16* quad, int slice, int /*part*/) {
  return load_as<__m512i>(quad + slice * kPanelWidth * 2);
}

// The two bytes of the BF16 that equals each non-negative FP8 code.
struct Fp8Table {
  alignas(64) uint8_t low[128], high[128];
};

constexpr Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8, mantissa = code % 8;
    const float value = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-9f;
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    table.low[code] = bits >> 16 & 0xff;
    table.high[code] = bits >> 24;
  }
  return table;
}();

// A lookup reads the low seven bits of each code.
MBUILD_INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
  return _mm512_permutex2var_epi8(load_as<__m512i>(table), codes, load_as<__m512i>(table + 64));
}

MBUILD_INLINE __m512i load_slice(const Fp8* quad, int slice, int /*part*/) {
  // Unpacking works within 128-bit lanes, so first give each lane eight bytes of both slices.
  const __m512i line = load_as<__m512i>(quad);
  const __m512i codes = __builtin_shufflevector(line, line, 0, 4, 1, 5, 2, 6, 3, 7);
  const __m512i signs = codes & _mm512_set1_epi32(static_cast<int>(0x80808080));
  const __m512i low = look_up(kFp8Table.low, codes);
  const __m512i high = look_up(kFp8Table.high, codes) | signs;
  return slice ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high);
}

}  // namespace
}  // namespace mbuild
