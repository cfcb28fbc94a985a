// NEON with `bfdot`: Neoverse V1 (Graviton 3) on. Activations are rounded to BF16.
#include "isa/neon.h"

namespace mbuild {
namespace {

using Operand = Bf16;
using OperandVector = Words;
constexpr int kSliceDepth = 2;
constexpr int upcast_from_rows(bool /*fp8*/) { return 13; }
constexpr float kFp8Gain = 1;

// `x` is a broadcast. Multiplying by its first lane saves the instruction that fills the others.
MBUILD_INLINE Floats dot_add(Words x, Words weights, Floats sum) {
  asm volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(weights), "w"(x[0]));
  return sum;
}

MBUILD_INLINE void store_operands(Bf16* to, Floats v) {
  const bfloat16x4_t rounded = vcvt_bf16_f32(v);
  std::memcpy(to, &rounded, sizeof rounded);
}

MBUILD_INLINE Words broadcast_slice(const Bf16* from) { return Words{} + load_as<uint32_t>(from); }

MBUILD_INLINE Words load_slice(const Bf16* quad, int slice, int part) {
  return load_as<Words>(quad + (slice * kPanelWidth + part * kLanes) * 2);
}

// A normal FP8 code becomes a BF16 when it is shifted left by 4 and its exponent is raised by 120.
// The two bytes of the 16 smallest magnitudes, which include the subnormals, come from tables.
MBUILD_INLINE Words load_slice(const Fp8* quad, int slice, int part) {
  constexpr Bytes kLow = {0x00, 0x00, 0x80, 0xc0, 0x00, 0x20, 0x40, 0x60,
                          0x80, 0x90, 0xa0, 0xb0, 0xc0, 0xd0, 0xe0, 0xf0};
  constexpr Bytes kHigh = {0x00, 0x3b, 0x3b, 0x3b, 0x3c, 0x3c, 0x3c, 0x3c,
                           0x3c, 0x3c, 0x3c, 0x3c, 0x3c, 0x3c, 0x3c, 0x3c};
  const Bytes codes = load_as<Bytes>(quad + slice * kPanelWidth * 2 + part / 2 * 16);
  const Bytes magnitudes = codes & 0x7f;
  const Bytes low = vqtbx1q_u8(codes << 4, kLow, magnitudes);
  const Bytes high = vqtbx1q_u8((magnitudes >> 4) + 120 / 2, kHigh, magnitudes);
  const Bytes with_sign = vbslq_u8(vdupq_n_u8(0x7f), high, codes);
  return (Words)(part % 2 ? vzip2q_u8(low, with_sign) : vzip1q_u8(low, with_sign));
}

}  // namespace
}  // namespace mbuild

#include "ops/all.h"

namespace mbuild {
extern const Kernels kNeonBf16Kernels = kernel_table("neon_bf16", &kNeonDotprodOps);
}
