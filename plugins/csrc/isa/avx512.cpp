// AVX-512 without BF16: Skylake to Ice Lake. The arithmetic is AVX2's, on twice the lanes.
#include <immintrin.h>

#define MBUILD_LANES 16
#define MBUILD_VNNI 0
#include "isa/x86_integers.h"
#include "ops/float_operands.h"

namespace mbuild {
namespace {

// Of 32 registers, 6 rows of 4 panels take 24 for sums, 4 for weights and 1 for a broadcast.
constexpr int kTileRows = 6;
constexpr int tile_panels(int /*rows*/, bool /*fp8*/) { return 4; }
// These were measured on Skylake, whose L3 is slow: a block's rows should stay in L2, and BF16
// weights converted ahead to float32 cost more in L2 traffic than they save.
constexpr int kMaxBlockRows = 132;
constexpr int upcast_from_rows(bool fp8) { return fp8 ? 13 : kMaxBlockRows + 1; }

MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// This is assembly for the reason that avx2.cpp gives.
MBUILD_INLINE Floats dot_add(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// FP8 is read through float16, as in avx2.cpp.
constexpr float kFp8Gain = 256;

MBUILD_INLINE Floats load_slice(const Fp8* quad, int slice, int /*part*/) {
  const __m512i pairs = load_as<__m512i>(quad);
  const __m512i codes = slice % 2 ? pairs : _mm512_slli_epi16(pairs, 8);
  const __m512i both = _mm512_srai_epi16(codes, 1) & _mm512_set1_epi16(static_cast<short>(0xbf80));
  const __m256i halves = slice / 2 ? __builtin_shufflevector(both, both, 4, 5, 6, 7)
                                   : __builtin_shufflevector(both, both, 0, 1, 2, 3);
  return _mm512_maskz_cvtph_ps(0xffff, halves);  // the unmasked one makes GCC 12 warn
}

}  // namespace
}  // namespace mbuild

#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAvx512Kernels = kernel_table("avx512", &kIntegerOpList);
}
