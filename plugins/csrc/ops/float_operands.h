// Tile primitives for instruction sets that multiply in float32, one input at a time.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

using Operand = float;
using OperandVector = Floats;
constexpr int kSliceDepth = 1;

MBUILD_INLINE void store_operands(float* to, Floats v) { store(to, v); }
MBUILD_INLINE Floats broadcast_slice(const float* from) { return splat(*from); }

MBUILD_INLINE Floats load_slice(const Bf16* quad, int slice, int part) {
  const Words pairs = load_as<Words>(quad + (slice / 2 * kPanelWidth + part * kLanes) * 2);
  return (Floats)(slice % 2 ? pairs & 0xffff0000u : pairs << 16);
}

// Weights that were converted to float32 are stored as [input][16].
MBUILD_INLINE Floats load_slice(const float* quad, int slice, int part) {
  return load(quad + slice * kPanelWidth + part * kLanes);
}

}  // namespace
}  // namespace mbuild
