// Written from the instructions' documented semantics. Where AVX2 has the same instruction at half
// the width, it runs twice.
#include "instructions.h"

#include <cstring>

namespace mbuild {
namespace {

using Words = uint16_t __attribute__((vector_size(64)));
using Dwords = uint32_t __attribute__((vector_size(64)));
using Signed = int32_t __attribute__((vector_size(64)));
using HalfBytes = char __attribute__((vector_size(32)));
using HalfWords = short __attribute__((vector_size(32)));
using HalfFloats = float __attribute__((vector_size(32)));

template <class Half>
struct Halves {
  Half low, high;
};

template <class Half, class Instruction, class Vector, class... Others>
Vector in_halves(const Instruction& instruction, const Vector& first, const Others&... others) {
  const auto split = [](const Vector& v) { return __builtin_bit_cast(Halves<Half>, v); };
  return __builtin_bit_cast(
      Vector, (Halves<Half>{(Half)instruction(split(first).low, split(others).low...),
                            (Half)instruction(split(first).high, split(others).high...)}));
}

// The BF16 instructions treat subnormal inputs and results as zero.
__m512 flush(const __m512& x) {
  const Signed subnormal = (Signed)(((Dwords)x & 0x7f800000) - 1) >> 31;
  return (__m512)((Dwords)x & ~((Dwords)subnormal >> 1));
}

__m512 even_bf16(const Dwords& pairs) { return flush((__m512)(pairs << 16)); }
__m512 odd_bf16(const Dwords& pairs) { return flush((__m512)(pairs & 0xffff0000)); }

Dwords signed_byte(const Dwords& x, int i) { return (Dwords)((Signed)(x << (24 - 8 * i)) >> 24); }

struct Tile {
  int rows, row_bytes;
  Dwords data[16];
};

thread_local Tile tiles[8];

// The processor faults on a tile that has no shape, and on shapes that do not fit together.
Tile& configured(int number) {
  if (tiles[number].rows == 0) __builtin_trap();
  return tiles[number];
}

template <class Update>
void update_sums(int sums, int x, int weights, const Update& update) {
  Tile &c = configured(sums), &a = configured(x), &b = configured(weights);
  if (c.rows != a.rows || a.row_bytes != 4 * b.rows || c.row_bytes != b.row_bytes) __builtin_trap();
  for (int row = 0; row < c.rows; ++row) update(c.data[row], a.data[row], b);
}

}  // namespace

__m512 _mm512_fmadd_ps(const __m512& a, const __m512& b, const __m512& c) {
  return in_halves<HalfFloats>([](auto... x) { return __builtin_ia32_vfmaddps256(x...); }, a, b, c);
}

// The odd element of each pair goes first, and each product is rounded into the sum.
__m512 _mm512_dpbf16_ps(const __m512& sum, const __m512bh& a, const __m512bh& b) {
  const __m512 half = flush(_mm512_fmadd_ps(odd_bf16((Dwords)a), odd_bf16((Dwords)b), sum));
  return flush(_mm512_fmadd_ps(even_bf16((Dwords)a), even_bf16((Dwords)b), half));
}

__m256bh _mm512_cvtneps_pbh(const __m512& x) {
  const Dwords bits = (Dwords)flush(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  __m256bh out{};
  for (int i = 0; i < 16; ++i) out[i] = x[i] != x[i] ? bits[i] >> 16 | 0x40 : rounded[i] >> 16;
  return out;
}

__m512i _mm512_set1_epi16(short x) { return (__m512i)(Words{} + static_cast<uint16_t>(x)); }
__m512i _mm512_set1_epi32(int x) { return (__m512i)(Dwords{} + static_cast<uint32_t>(x)); }

__m512i _mm512_permutex2var_epi8(const __m512i& a, const __m512i& index, const __m512i& b) {
  uint8_t table[128], bytes[64];
  std::memcpy(table, &a, 64);
  std::memcpy(table + 64, &b, 64);
  std::memcpy(bytes, &index, 64);
  for (uint8_t& byte : bytes) byte = table[byte & 127];
  return __builtin_bit_cast(__m512i, bytes);
}

#define MBUILD_IN_HALVES(name, Half, builtin)                                                    \
  __m512i name(const __m512i& a, const __m512i& b) {                                             \
    return in_halves<Half>([](Half x, Half y) { return __builtin_ia32_##builtin(x, y); }, a, b); \
  }
MBUILD_IN_HALVES(_mm512_shuffle_epi8, HalfBytes, pshufb256)
MBUILD_IN_HALVES(_mm512_madd_epi16, HalfWords, pmaddwd256)
MBUILD_IN_HALVES(_mm512_maddubs_epi16, HalfBytes, pmaddubsw256)
MBUILD_IN_HALVES(_mm512_unpacklo_epi8, HalfBytes, punpcklbw256)
MBUILD_IN_HALVES(_mm512_unpackhi_epi8, HalfBytes, punpckhbw256)

__m512i _mm512_add_epi16(const __m512i& a, const __m512i& b) {
  return (__m512i)((Words)a + (Words)b);
}

__m512i _mm512_dpbusd_epi32(const __m512i& sums, const __m512i& a, const __m512i& b) {
  Dwords out = (Dwords)sums;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) out += ((Dwords)a >> 8 * i & 0xff) * signed_byte((Dwords)b, i);
  return (__m512i)out;
}

void tile_release() { std::memset(tiles, 0, sizeof tiles); }

void tile_configure(const void* config) {
  tile_release();
  const auto* bytes = static_cast<const uint8_t*>(config);
  for (int i = 0; i < 8; ++i) tiles[i].rows = bytes[48 + i], tiles[i].row_bytes = bytes[16 + 2 * i];
}

void tile_zero(int tile) { std::memset(configured(tile).data, 0, sizeof tiles[tile].data); }

void tile_load(int tile, const void* from, int64_t stride) {
  Tile& to = configured(tile);
  for (int row = 0; row < to.rows; ++row) {
    std::memcpy(to.data + row, static_cast<const char*>(from) + row * stride, to.row_bytes);
  }
}

void tile_store(int tile, void* to, int64_t stride) {
  const Tile& from = configured(tile);
  for (int row = 0; row < from.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, from.data + row, from.row_bytes);
  }
}

// The even and the odd inputs are summed apart, and then added to the sum.
void tile_dot_bf16(int sums, int x, int weights) {
  update_sums(sums, x, weights, [](Dwords& sum, const Dwords& row, const Tile& panel) {
    __m512 even{}, odd{};
    for (int k = 0; k < panel.rows; ++k) {
      even += __builtin_bit_cast(float, row[k] << 16) * (__m512)(panel.data[k] << 16);
      odd += __builtin_bit_cast(float, row[k] & 0xffff0000) * (__m512)(panel.data[k] & 0xffff0000);
    }
    sum = (Dwords)flush(flush((__m512)sum) + flush(even + odd));
  });
}

void tile_dot_int8(int sums, int x, int weights) {
  update_sums(sums, x, weights, [](Dwords& sum, const Dwords& row, const Tile& panel) {
    for (int k = 0; k < panel.rows; ++k) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        sum += signed_byte(panel.data[k], i) * uint32_t(int8_t(row[k] >> 8 * i));
      }
    }
  });
}

}  // namespace mbuild
