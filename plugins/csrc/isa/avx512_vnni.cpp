// The integer ops for AVX-512 with VNNI: Cascade Lake and Zen 4 on.
#include <immintrin.h>

#define MBUILD_LANES 16
#define MBUILD_VNNI 1
#include "isa/x86_integers.h"
#include "ops/integer/all.h"

namespace mbuild {
namespace {
MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
}  // namespace

extern const List<Op> kAvx512VnniOps = kIntegerOpList;
}  // namespace mbuild
