#include <immintrin.h>
// The intrinsics come first, then the primitives built on them, then the ops built on those.
#include "isa/avx512_bf16.h"
#include "ops/all.h"

namespace mbuild {
extern const Kernels kAvx512Bf16Kernels = kernel_table("avx512_bf16", &kAvx512VnniOps);
}
