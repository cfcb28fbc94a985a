// The table of CPU ops. Each instruction set includes it after defining the primitives that
// ops/tile.h lists.
#pragma once

#include "ops/activations.h"
#include "ops/attention/image.h"
#include "ops/attention/latent.h"
#include "ops/attention/window.h"
#include "ops/embedding.h"
#include "ops/experts.h"
#include "ops/rowwise.h"
#if defined(MBUILD_AMX)
#include "ops/amx/float_gemm.h"
#else
#include "ops/gemm/floats.h"
#endif
#if defined(MBUILD_EXAMPLES)
#include "examples/int8_groups.h"
#include "examples/soft_cap.h"
#endif

namespace mbuild {
namespace {

template <class Format>
void multiply_floats(ThreadPool& pool, const Operands& in, const GemmProblem& problem) {
  FloatGemm<Format>(in, problem).run(pool, problem);
}

constexpr Op kOps[] = {
    // The weight formats that are multiplied as floats. ops/integer/all.h has the others.
    {"Bf16Experts", experts<multiply_floats<Bf16Format>>},
    {"Bf16Gemm", gemm<multiply_floats<Bf16Format>>},
    {"BlockFp8Experts", experts<multiply_floats<BlockFp8Format>>},
    {"BlockFp8Gemm", gemm<multiply_floats<BlockFp8Format>>},
    {"Fp8Experts", experts<multiply_floats<Fp8Format>>},
    {"Fp8Gemm", gemm<multiply_floats<Fp8Format>>},
    {"Fp8StaticGemm", gemm<multiply_floats<Fp8Format>>},

    {"AddRmsNorm", add_rms_norm},
    {"BiasAdd", bias_add},
    {"Concat", concat},
    {"Embedding", embedding<Bf16Table>},
    {"EmbeddingWithImages", embedding_with_images<Bf16Table>},
    {"ErfGelu", activate<gelu>},
    {"GatherRows", gather_rows},
    {"GeGlu", glu<gelu>},
    {"GridRotaryTable", grid_rotary_table},
    {"ImageAttention", image_attention},
    {"Int8Embedding", embedding<Int8Table>},
    {"Int8EmbeddingWithImages", embedding_with_images<Int8Table>},
    {"PagedLatentAttention", paged_latent_attention<multiply_floats<Bf16Format>>},
    {"PagedWindowAttention", paged_window_attention},
    {"ResidualAdd", residual_add},
    {"RmsNorm", rms_norm},
    {"RotaryTable", rotary_table},
    {"Silu", activate<silu>},
    {"SwiGlu", glu<silu>},
    {"TanhGeGlu", glu<tanh_gelu>},
    {"TanhGelu", activate<tanh_gelu>},
#if defined(MBUILD_EXAMPLES)  // the two entries that docs/extending.md describes, for the tests
    {"Int8GroupsGemm", int8_groups_gemm},
    {"SoftCap", soft_cap},
#endif
};

constexpr Kernels kernel_table(const char* name, const List<Op>* integer_ops) {
  return {name, {kOps, sizeof kOps / sizeof(Op)}, integer_ops, max, exp_sum};
}

}  // namespace
}  // namespace mbuild
