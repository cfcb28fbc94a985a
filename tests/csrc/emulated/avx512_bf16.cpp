// The kernels for AVX-512 with BF16 and VNNI, over emulated instructions.
#include "instructions.h"

#define MBUILD_VNNI 1
#include "isa/avx512_bf16.h"
#include "isa/x86_integers.h"
#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAvx512Bf16EmulatedKernels =
    kernel_table("avx512_bf16_emulated", &kIntegerOpList);
}
