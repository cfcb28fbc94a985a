// The table of the ops that multiply integers. It stands apart from ops/all.h, so that an
// instruction set which only adds dot products of bytes compiles nothing else.
#pragma once

#include "ops/integer/gemm.h"

namespace mbuild {
namespace {

constexpr Op kIntegerOps[] = {
    {"AsymmetricInt4Gemm", integer_gemm<Int4Codes, true>},
    {"AsymmetricInt8Gemm", integer_gemm<Int8Codes, true>},
    {"Int4Gemm", integer_gemm<Int4Codes, false>},
    {"Int8Gemm", integer_gemm<Int8Codes, false>},
    {"Nvfp4Gemm", integer_gemm<E2m1Codes, false>},
};

constexpr List<Op> kIntegerOpList = {kIntegerOps, sizeof kIntegerOps / sizeof(Op)};

}  // namespace
}  // namespace mbuild
