// The layout of a stored weight matrix, which mbuild_plugins/panels.py writes.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

// A matrix [outputs, inputs], stored zero-padded as [outputs / 16][inputs / 2][16][2].
template <class Element>
struct Panels {
  // The matrix is the op's first weight.
  Panels(const Operands& in, int64_t outputs, int64_t inputs)
      : outputs(outputs),
        inputs(inputs),
        data(static_cast<const Element*>(in.weight(
            0, round_up(outputs, kPanelWidth) * round_up(inputs, kQuad) * sizeof(Element)))) {}

  Element at(int64_t output, int64_t input) const {
    const Element* panel = data + output / kPanelWidth * round_up(inputs, kQuad) * kPanelWidth;
    return panel[(input / 2 * kPanelWidth + output % kPanelWidth) * 2 + input % 2];
  }

  int64_t outputs, inputs;
  const Element* data;
};

}  // namespace
}  // namespace mbuild
