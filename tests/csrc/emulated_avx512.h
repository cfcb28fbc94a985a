// Plain C++ versions of the AVX-512 intrinsics that the kernels use, written from the instructions'
// documented semantics. They let a processor without AVX-512 test that code's logic and rounding.
// Only development builds hold emulated kernels, and nothing picks them by default.
#pragma once

#include <cmath>
#include <cstdint>

namespace {

using __m512 = float __attribute__((vector_size(64)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256bh = uint16_t __attribute__((vector_size(32)));
using Bytes = uint8_t __attribute__((vector_size(64)));
using Dwords = uint32_t __attribute__((vector_size(64)));

// The BF16 instructions treat subnormal inputs and results as zero.
float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0.0f : x; }

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// The odd element of each pair goes first, and each product is rounded into the sum.
__attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const __m512 a_odd = (__m512)((Dwords)a & 0xffff0000), a_even = (__m512)((Dwords)a << 16);
  const __m512 b_odd = (__m512)((Dwords)b & 0xffff0000), b_even = (__m512)((Dwords)b << 16);
  for (int i = 0; i < 16; ++i) {
    const float half = flush(__builtin_fmaf(flush(a_odd[i]), flush(b_odd[i]), sum[i]));
    sum[i] = flush(__builtin_fmaf(flush(a_even[i]), flush(b_even[i]), half));
  }
  return sum;
}

__m256bh _mm512_cvtneps_pbh(__m512 x) {
  __m256bh out{};
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, flush(x[i]));
    out[i] = x[i] != x[i] ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return out;
}

__m512i _mm512_set1_epi32(int x) { return (__m512i)(Dwords{} + static_cast<uint32_t>(x)); }

__attribute__((noinline)) __m512i _mm512_permutex2var_epi8(__m512i a, __m512i index, __m512i b) {
  Bytes out{};
  for (int i = 0; i < 64; ++i) {
    const uint8_t at = ((Bytes)index)[i];
    out[i] = ((Bytes)(at & 64 ? b : a))[at & 63];
  }
  return (__m512i)out;
}

__attribute__((noinline)) __m512i unpack(__m512i a, __m512i b, int first) {
  Bytes out{};
  for (int i = 0; i < 64; ++i) out[i] = ((Bytes)(i % 2 ? b : a))[i / 16 * 16 + first + i % 16 / 2];
  return (__m512i)out;
}

__attribute__((noinline)) __m512i _mm512_shuffle_epi8(__m512i table, __m512i index) {
  Bytes out{};
  for (int i = 0; i < 64; ++i) {
    const uint8_t at = ((Bytes)index)[i];
    out[i] = at & 128 ? 0 : ((Bytes)table)[i / 16 * 16 + at % 16];
  }
  return (__m512i)out;
}

__attribute__((noinline)) __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  Dwords out = (Dwords)sums;
  for (int i = 0; i < 64; ++i) out[i / 4] += ((Bytes)a)[i] * static_cast<int8_t>(((Bytes)b)[i]);
  return (__m512i)out;
}

__m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { return unpack(a, b, 0); }
__m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { return unpack(a, b, 8); }

}  // namespace
