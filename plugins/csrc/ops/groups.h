// The scales and zero points of a weight in one of the formats of weight_formats/grouped.py.
#pragma once

#include "isa/widening.h"

namespace mbuild {
namespace {

MBUILD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The numbers are ONNX's element types.
enum class ScaleType { kF32 = 1, kU8 = 2, kF16 = 10, kBf16 = 16, kFp8 = 17 };

constexpr int kMaxGroupSize = 256;

// Scales and zero points are stored as [outputs / 16][groups][16].
class Groups {
 public:
  // The op's weights are the codes, the scales, the output scales and any zero points.
  Groups(const Operands& in, int64_t outputs, int64_t inputs, bool asymmetric)
      : type_(static_cast<ScaleType>(static_cast<int>(in.attribute("scale_type")))) {
    const int64_t size = static_cast<int64_t>(in.attribute("group_size"));
    in.require(size == 0 || (size >= 16 && size <= kMaxGroupSize && (size & (size - 1)) == 0),
               "the group size must be 0, or a power of two from 16 to 256");
    in.require(scale_bytes() > 0, "the scale type is unknown");
    shift_ = size ? __builtin_ctzll(size) : 31;
    count_ = group_of(inputs - 1) + 1;
    const int64_t values = round_up(outputs, kPanelWidth) * count_;
    scales_ = static_cast<const uint8_t*>(in.weight(1, values * scale_bytes()));
    output_scales_ = in.floats(2, outputs);
    if (asymmetric) zero_points_ = static_cast<const uint8_t*>(in.weight(3, values));
  }

  int shift() const { return shift_; }
  int64_t size() const { return int64_t{1} << shift_; }
  int64_t group_of(int64_t input) const { return input >> shift_; }
  bool asymmetric() const { return zero_points_ != nullptr; }
  const float* output_scales() const { return output_scales_; }

  // Returns the position of one output's group among the scales, and among the zero points.
  int64_t index(int64_t output, int64_t group) const {
    return (output / kPanelWidth * count_ + group) * kPanelWidth + output % kPanelWidth;
  }

  // Converts `count` scales, which is a multiple of kLanes.
  MBUILD_INLINE void read_scales(int64_t index, int64_t count, float* to) const {
    const auto convert = [&](const auto* from, const auto& to_value) {
      for (int64_t i = 0; i < count; i += kLanes) store(to + i, to_value(from + index + i));
    };
    const auto* halves = reinterpret_cast<const uint16_t*>(scales_);
    switch (type_) {
      case ScaleType::kF32:
        return convert(reinterpret_cast<const float*>(scales_), [](auto* at) { return load(at); });
      case ScaleType::kF16:
        return convert(halves, [](auto* at) { return load_float16(at); });
      case ScaleType::kBf16:
        return convert(halves, [](auto* at) { return (Floats)((Words)load_widened(at) << 16); });
      case ScaleType::kU8:
        return convert(scales_, [](auto* at) { return to_floats(load_widened(at)); });
      case ScaleType::kFp8:
        // Moved into a float32's sign, exponent and mantissa, a code reads as its value / 2^120.
        return convert(scales_, [](auto* at) {
          const Ints high = (Ints)((Words)load_widened(at) << 24);
          return (Floats)((Words)(high >> 4) & 0x87f00000) * 0x1p120f;
        });
    }
  }

  MBUILD_INLINE void read_zero_points(int64_t index, int64_t count, int offset, float* to) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(to + i, to_floats(load_widened(zero_points_ + index + i) - offset));
    }
  }

  // The range may lie past the last group.
  MBUILD_INLINE void prefetch(int64_t index, int64_t count) const {
    prefetch_bytes<kL2>(scales_, index * scale_bytes(), count * scale_bytes());
    if (zero_points_) prefetch_bytes<kL2>(zero_points_, index, count);
  }

 private:
  int scale_bytes() const {
    if (type_ == ScaleType::kU8 || type_ == ScaleType::kFp8) return 1;
    if (type_ == ScaleType::kF16 || type_ == ScaleType::kBf16) return 2;
    return type_ == ScaleType::kF32 ? 4 : 0;
  }

  ScaleType type_;
  int shift_;
  int64_t count_;
  const uint8_t* scales_;
  const uint8_t* zero_points_ = nullptr;
  const float* output_scales_;
};

}  // namespace
}  // namespace mbuild
