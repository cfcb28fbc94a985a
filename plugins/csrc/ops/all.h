// Included by each instruction set after it has defined the primitives that ops/tile.h lists.
#pragma once

#include "ops/attention.h"
#include "ops/gemm.h"
#include "ops/rowwise.h"

namespace mbuild {
namespace {

constexpr Kernels kernel_table(const char* name) {
  return {name,     embedding, rotary_table, rms_norm,  add_rms_norm, gemm,
          bias_add, swiglu,    gather_rows,  attention, max,          exp_sum};
}

}  // namespace
}  // namespace mbuild
