// The weight formats that are multiplied as floats. Each reads its tensors in the order that
// mbuild_plugins/weight_formats gives them, and says how a finished sum is dequantized.
#pragma once

#include "ops/groups.h"
#include "ops/panels.h"

namespace mbuild {
namespace {

struct Bf16Format {
  using Weight = Bf16;

  Bf16Format(const Operands& in, int64_t outputs, int64_t inputs) : panels(in, outputs, inputs) {}

  MBUILD_INLINE Floats dequantize(Floats sums, int64_t /*output*/, int /*count*/) const {
    return sums;
  }

  Panels<Weight> panels;
};

// FP8 with a scale for each output. The CPU leaves activations unquantized, so this also serves the
// format with a static input scale.
struct Fp8Format {
  using Weight = Fp8;

  Fp8Format(const Operands& in, int64_t outputs, int64_t inputs)
      : panels(in, outputs, inputs), scales(in.floats(1, outputs)) {}

  MBUILD_INLINE Floats dequantize(Floats sums, int64_t output, int count) const {
    return sums * (load(scales + output, count) * kFp8Gain);
  }

  Panels<Weight> panels;
  const float* scales;
};

// FP8 with a scale for each group of inputs. The GEMM applies a format's `groups` as it sums.
struct BlockFp8Format {
  using Weight = Fp8;

  BlockFp8Format(const Operands& in, int64_t outputs, int64_t inputs)
      : panels(in, outputs, inputs), groups(in, outputs, inputs, false) {
    in.require(groups.size() <= kMaxGroupSize, "the group size is 0");
  }

  MBUILD_INLINE Floats dequantize(Floats sums, int64_t output, int count) const {
    return sums * (load(groups.output_scales() + output, count) * kFp8Gain);
  }

  Panels<Weight> panels;
  Groups groups;
};

template <class Format>
concept Grouped = requires(Format format) { format.groups; };

}  // namespace
}  // namespace mbuild
