// The integer ops for AVX-512 without VNNI, over emulated instructions.
#include "instructions.h"

#define MBUILD_LANES 16
#define MBUILD_VNNI 0
#include "isa/x86_integers.h"
#include "ops/integer/all.h"

namespace mbuild {
namespace {
MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
}  // namespace

extern const List<Op> kAvx512EmulatedOps = kIntegerOpList;
}  // namespace mbuild
