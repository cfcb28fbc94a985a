// The integer ops for AVX2 with AVX-VNNI: Alder Lake and Sierra Forest on.
#include <immintrin.h>

#define MBUILD_LANES 8
#define MBUILD_VNNI 1
#include "isa/x86_integers.h"
#include "ops/integer/all.h"

namespace mbuild {
namespace {
MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
}  // namespace

extern const List<Op> kAvx2VnniOps = kIntegerOpList;
}  // namespace mbuild
