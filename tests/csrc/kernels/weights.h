// Random weights in every format: as an engine stores them, and as the numbers that they stand for.
#pragma once

#include "harness.h"

enum class Codes { kBf16, kFp8, kInt8, kInt4, kE2m1 };

// The numbers are ONNX's element types.
enum class Scale { kNone = 0, kF32 = 1, kU8 = 2, kF16 = 10, kBf16 = 16, kFp8 = 17 };

struct Format {
  const char* name;  // its ops' names start with this
  Codes codes;
  Scale scale = Scale::kNone;  // the type of its groups' scales
  int group_size = 0;          // 0 is a whole row
  bool asymmetric = false;

  bool integer() const { return codes != Codes::kBf16 && codes != Codes::kFp8; }
};

constexpr Format kBf16Format{"Bf16", Codes::kBf16};

// Rows [first, first + outputs) of an endless matrix.
class Weight {
 public:
  Weight(const Format& format, int outputs, int inputs, int first = 0)
      : format(format), values(outputs, inputs) {
    const int bits = format.codes == Codes::kBf16                                  ? 16
                     : format.codes == Codes::kFp8 || format.codes == Codes::kInt8 ? 8
                                                                                   : 4;
    const int multiple = format.integer() ? 32 : 4, run = format.integer() ? 32 / bits : 2;
    const int depth = (inputs + multiple - 1) / multiple * multiple;
    const int group_size = format.group_size ? format.group_size : inputs;
    const int groups = (inputs + group_size - 1) / group_size, padded = (outputs + 15) / 16 * 16;
    Tensor codes(padded * depth * bits / 8), zero_points(padded * groups);
    Tensor scales(padded * groups * scale_bytes());
    Table output_scales(1, outputs);

    for (int output = 0; output < outputs; ++output) {
      const int seed = 1000 + first + output, panel = output / 16, lane = output % 16;
      const float output_scale = output_scales[0][output] =
          format.codes == Codes::kBf16 ? 1 : (1 + random_bits(seed, -1) % 100) / 8192.0f;
      float* row = values[output];
      for (int group = 0; group < groups; ++group) {
        const int index = (panel * groups + group) * 16 + lane;
        const double scale = draw_scale(random_bits(seed, -2 - group), scales, index);
        zero_points[index] = random_bits(~seed, group) % (bits == 4 ? 121 : 256);
        const int zero_point = zero_points[index];
        for (int i = group * group_size; i < inputs && i < (group + 1) * group_size; ++i) {
          const uint32_t code = draw_code(random_bits(seed, i));
          const int bit = (panel * depth * 16 + (i / run * 16 + lane) * run + i % run) * bits;
          uint8_t* at = codes.data() + bit / 8;
          at[0] |= code << bit % 8;
          if (bits == 16) at[1] = code >> 8;
          row[i] = decode(code, zero_point) * scale * output_scale;
        }
      }
    }
    tensors.push_back(codes);
    if (format.scale != Scale::kNone) tensors.push_back(scales);
    if (format.codes != Codes::kBf16) tensors.push_back(tensor_of(output_scales));
    if (format.asymmetric) tensors.push_back(zero_points);
  }

  Call call(const char* kind) const {
    return {std::string(format.name) + kind,
            tensors,
            {{"scale_type", double(format.scale)}, {"group_size", double(format.group_size)}}};
  }

  const Format format;
  Table values;
  std::vector<Tensor> tensors;

 private:
  static uint32_t finite_fp8(uint32_t bits) { return bits % 128 == 127 ? bits & 128 : bits % 256; }

  uint32_t draw_code(uint32_t bits) const {
    if (format.codes == Codes::kBf16) return 0x3d00 | (bits & 0x81ff);
    if (format.codes == Codes::kFp8) return finite_fp8(bits);
    return bits % (format.codes == Codes::kInt8 ? 256 : 16);
  }

  // An int4 zero point counts in eighths.
  double decode(uint32_t code, int zero_point) const {
    if (format.codes == Codes::kInt8) return int(code) - (format.asymmetric ? zero_point : 128);
    if (format.codes == Codes::kInt4) return code - (format.asymmetric ? zero_point / 8.0 : 8);
    if (format.codes == Codes::kE2m1) return kE2m1.decode(code);
    return (format.codes == Codes::kFp8 ? kE4m3 : kBfloat16).decode(code);
  }

  int scale_bytes() const {
    if (format.scale == Scale::kF32) return 4;
    return format.scale == Scale::kF16 || format.scale == Scale::kBf16 ? 2 : 1;
  }

  // Stores a scale, and returns its value. The wider types' magnitudes stay near 1.
  double draw_scale(uint32_t bits, Tensor& scales, int index) const {
    const auto stored = [&](uint32_t code) {
      std::memcpy(scales.data() + index * scale_bytes(), &code, scale_bytes());
      return code;
    };
    if (format.scale == Scale::kF32)
      return kFloat32.decode(stored(0x3f000000 | (bits & 0x80ffffff)));
    if (format.scale == Scale::kF16) return kFloat16.decode(stored(0x3800 | (bits & 0x87ff)));
    if (format.scale == Scale::kBf16) return kBfloat16.decode(stored(0x3f00 | (bits & 0x80ff)));
    if (format.scale == Scale::kFp8) return kE4m3.decode(stored(finite_fp8(bits)));
    return format.scale == Scale::kU8 ? stored(bits % 256) : 1;
  }
};
