// NEON as every Armv8.0 has it. Weights are converted to float32, and activations are never
// rounded.
#include "isa/neon.h"
#include "isa/neon_integers.h"
#include "ops/float_operands.h"

namespace mbuild {
namespace {

constexpr int upcast_from_rows(bool fp8) { return fp8 ? 13 : 40; }

// `x` is a broadcast. Multiplying by its first lane saves the instruction that fills the others.
MBUILD_INLINE Floats dot_add(Floats x, Floats weights, Floats sum) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(weights), "w"(x[0]));
  return sum;
}

// FP8 is read through float16, as in avx2.cpp.
constexpr float kFp8Gain = 256;

MBUILD_INLINE Floats load_slice(const Fp8* quad, int slice, int part) {
  const auto pairs = load_as<int16x8_t>(quad + slice / 2 * kPanelWidth * 2 + part / 2 * 16);
  const int16x8_t codes = slice % 2 ? pairs : vshlq_n_s16(pairs, 8);
  const auto halves = (float16x8_t)((uint16x8_t)vshrq_n_s16(codes, 1) & 0xbf80);
  return part % 2 ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
}

}  // namespace
}  // namespace mbuild

#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kNeonKernels = kernel_table("neon", &kIntegerOpList);
}
