// The layout of a stored weight matrix, which mbuild_plugins/panels.py writes.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

// The inputs of integer and 4-bit weights are padded to a multiple of this.
constexpr int kCodeMultiple = 32;

// A matrix [outputs, inputs], stored zero-padded as [outputs / 16][inputs / Run][16][Run].
template <class Element, int Run = 2, int Multiple = kQuad>
struct Panels {
  // The matrix is the op's first weight.
  Panels(const Operands& in, int64_t outputs, int64_t inputs)
      : outputs(outputs),
        inputs(inputs),
        data(static_cast<const Element*>(in.weight(
            0, round_up(outputs, kPanelWidth) * round_up(inputs, Multiple) * sizeof(Element)))) {}

  Element at(int64_t output, int64_t input) const {
    const Element* panel = data + output / kPanelWidth * round_up(inputs, Multiple) * kPanelWidth;
    return panel[(input / Run * kPanelWidth + output % kPanelWidth) * Run + input % Run];
  }

  int64_t outputs, inputs;
  const Element* data;
};

}  // namespace
}  // namespace mbuild
