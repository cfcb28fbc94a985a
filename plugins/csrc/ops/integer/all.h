// The table of the ops that multiply integers. It stands apart from ops/all.h, so that an
// instruction set which only adds dot products of bytes compiles nothing else.
#pragma once

#include "ops/experts.h"
#if defined(MBUILD_AMX)
#include "ops/amx/integer_gemm.h"
#else
#include "ops/integer/gemm.h"
#endif

namespace mbuild {
namespace {

template <class Codes, bool Asymmetric>
void multiply_integers(ThreadPool& pool, const Operands& in, const GemmProblem& problem) {
  const IntegerWeight<Codes> weight(in, problem.weight_outputs, problem.inputs, Asymmetric);
  if constexpr (!std::is_same_v<Codes, E2m1Codes>) {
    if (weight.groups.size() > 16)
      return IntegerGemm<Codes, 32>(weight, problem).run(pool, problem);
  }
  IntegerGemm<Codes, 16>(weight, problem).run(pool, problem);
}

constexpr Op kIntegerOps[] = {
    {"AsymmetricInt4Experts", experts<multiply_integers<Int4Codes, true>>},
    {"AsymmetricInt4Gemm", gemm<multiply_integers<Int4Codes, true>>},
    {"AsymmetricInt8Experts", experts<multiply_integers<Int8Codes, true>>},
    {"AsymmetricInt8Gemm", gemm<multiply_integers<Int8Codes, true>>},
    {"Int4Experts", experts<multiply_integers<Int4Codes, false>>},
    {"Int4Gemm", gemm<multiply_integers<Int4Codes, false>>},
    {"Int8Experts", experts<multiply_integers<Int8Codes, false>>},
    {"Int8Gemm", gemm<multiply_integers<Int8Codes, false>>},
    {"Nvfp4Experts", experts<multiply_integers<E2m1Codes, false>>},
    {"Nvfp4Gemm", gemm<multiply_integers<E2m1Codes, false>>},
};

constexpr List<Op> kIntegerOpList = {kIntegerOps, sizeof kIntegerOps / sizeof(Op)};

}  // namespace
}  // namespace mbuild
