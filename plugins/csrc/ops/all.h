// Included by each instruction set after it has defined the primitives that ops/tile.h lists.
#pragma once

#include "ops/attention.h"
#include "ops/gemm.h"
#include "ops/image_attention.h"
#include "ops/rowwise.h"

namespace mbuild {
namespace {

constexpr Kernels kernel_table(const char* name) {
  return {name,         embedding, rotary_table, rms_norm,  add_rms_norm,      gemm,
          bias_add,     swiglu,    gather_rows,  attention, grid_rotary_table, image_attention,
          residual_add, gelu,      max,          exp_sum};
}

}  // namespace
}  // namespace mbuild
