// 128-bit vectors with no intrinsics, which any processor can run.
#define MBUILD_LANES 4
#include "isa/portable_integers.h"
#include "ops/float_operands.h"

namespace mbuild {
namespace {

// A panel is four vectors, so two rows use half of SSE2's 16 registers for sums.
constexpr int kTileRows = 2;
constexpr int tile_panels(int rows, bool /*fp8*/) { return rows == 1 ? 2 : 1; }
constexpr int kMaxBlockRows = 516;
constexpr int upcast_from_rows(bool fp8) { return fp8 ? 40 : 256; }
constexpr float kFp8Gain = 1;

MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
MBUILD_INLINE Floats dot_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

MBUILD_INLINE Floats load_slice(const Fp8* quad, int slice, int part) {
  using Pairs = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Pairs pairs = load_as<Pairs>(quad + (slice / 2 * kPanelWidth + part * kLanes) * 2);
  const Words codes = __builtin_convertvector(pairs, Words) >> (slice % 2 * 8);
  // Read as a normal number, a subnormal code m is 2^-7 + m * 2^-10. Its value is m * 2^-9.
  const Floats normal = (Floats)(((codes & 0x7f) << 20) + (120u << 23));
  const Floats magnitude = normal < 0x1p-6f ? normal + normal - 0x1p-6f : normal;
  return (Floats)((Words)magnitude | (codes & 0x80) << 24);
}

}  // namespace
}  // namespace mbuild

#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kPortableKernels = kernel_table("portable", &kIntegerOpList);
}
