// Plain C++ versions of the AVX-512 intrinsics that the kernels use, and of isa/amx_instructions.h.
// They let any processor with AVX2 test that code's logic and rounding. Only development builds
// hold emulated kernels, and nothing picks them by default.
#pragma once

#include <cstdint>

namespace mbuild {

using __m512 = float __attribute__((vector_size(64)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256bh = uint16_t __attribute__((vector_size(32)));

__m512 _mm512_fmadd_ps(const __m512& a, const __m512& b, const __m512& c);
__m512 _mm512_dpbf16_ps(const __m512& sum, const __m512bh& a, const __m512bh& b);
__m256bh _mm512_cvtneps_pbh(const __m512& x);
__m512i _mm512_set1_epi16(short x);
__m512i _mm512_set1_epi32(int x);
__m512i _mm512_permutex2var_epi8(const __m512i& a, const __m512i& index, const __m512i& b);
__m512i _mm512_shuffle_epi8(const __m512i& table, const __m512i& index);
__m512i _mm512_unpacklo_epi8(const __m512i& a, const __m512i& b);
__m512i _mm512_unpackhi_epi8(const __m512i& a, const __m512i& b);
__m512i _mm512_add_epi16(const __m512i& a, const __m512i& b);
__m512i _mm512_madd_epi16(const __m512i& a, const __m512i& b);
__m512i _mm512_maddubs_epi16(const __m512i& a, const __m512i& b);
__m512i _mm512_dpbusd_epi32(const __m512i& sums, const __m512i& a, const __m512i& b);

void tile_configure(const void* config);
void tile_release();
void tile_zero(int tile);
void tile_load(int tile, const void* from, int64_t stride);
void tile_store(int tile, void* to, int64_t stride);
void tile_dot_bf16(int sums, int x, int weights);
void tile_dot_int8(int sums, int x, int weights);

}  // namespace mbuild
