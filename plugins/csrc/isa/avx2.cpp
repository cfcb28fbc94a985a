// AVX2 with FMA and F16C. Weights are converted to float32, and activations are never rounded.
#include <immintrin.h>

#define MBUILD_LANES 8
#define MBUILD_VNNI 0
#include "isa/x86_integers.h"
#include "ops/float_operands.h"

namespace mbuild {
namespace {

// Of 16 registers, 6 rows of one panel take 12 for sums, 2 for weights and 1 for a broadcast.
// Fewer rows take more panels, since two FMA pipes of latency 4 need 8 independent sums.
// FP8's conversion needs more registers than three rows of two panels leave.
constexpr int kTileRows = 6;
constexpr int tile_panels(int rows, bool fp8) {
  return rows == 1 ? 4 : rows <= (fp8 ? 2 : 3) ? 2 : 1;
}
// These were measured on Zen 3, where blocks of 132 or 516 rows were no faster.
constexpr int kMaxBlockRows = 264;
constexpr int upcast_from_rows(bool fp8) { return fp8 ? 13 : 64; }

MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// This is assembly because, with the intrinsic, GCC 12 moves a full tile's sums between registers
// and spills two of them.
MBUILD_INLINE Floats dot_add(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// Moved into a float16's sign, exponent and mantissa, an FP8 code reads as its value / 256,
// subnormals included.
constexpr float kFp8Gain = 256;

MBUILD_INLINE Floats load_slice(const Fp8* quad, int slice, int part) {
  const __m256i pairs = load_as<__m256i>(quad + slice / 2 * kPanelWidth * 2);
  // Multiplying the even bytes by 128 moves them and extends their signs in one instruction.
  const __m256i moved =
      slice % 2 ? _mm256_srai_epi16(pairs, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs);
  __m256i halves = moved & _mm256_set1_epi16(static_cast<short>(0xbf80));
  if (part == 0) return _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  // The upper half goes through memory, which on Zen 3 is a tenth faster than extracting it.
  asm("" : "+m"(halves));
  return _mm256_cvtph_ps(load_as<__m128i>(reinterpret_cast<const __m128i*>(&halves) + 1));
}

}  // namespace
}  // namespace mbuild

#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAvx2Kernels = kernel_table("avx2", &kIntegerOpList);
}
