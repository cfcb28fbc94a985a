// AMX with AVX-512 BF16: Sapphire Rapids on.
#include <immintrin.h>

#define MBUILD_AMX
#define MBUILD_VNNI 1
#include "isa/amx_instructions.h"
#include "isa/avx512_bf16.h"
#include "isa/x86_integers.h"
#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAmxKernels = kernel_table("amx", &kIntegerOpList);
}
