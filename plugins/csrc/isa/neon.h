// What the NEON instruction sets share. Their sizes follow from the registers, and were not timed.
#pragma once

#include <arm_neon.h>

#define MBUILD_LANES 4
#include "ops/vector.h"

namespace mbuild {
namespace {

// Of 32 registers, 6 rows of one panel take 24 for sums, 4 for weights and 1 for an activation.
// A lone row takes two panels, since four pipes need 8 independent sums.
constexpr int kTileRows = 6;
constexpr int tile_panels(int rows, bool /*fp8*/) { return rows == 1 ? 2 : 1; }
constexpr int kMaxBlockRows = 264;

MBUILD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

}  // namespace
}  // namespace mbuild
