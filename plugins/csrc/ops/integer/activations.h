// Activations rounded to int8, in blocks along each row. A block depends on its own row alone,
// which keeps the integer GEMM batch-invariant.
#pragma once

#include "ops/groups.h"

namespace mbuild {
namespace {

// A tile's unpacked weights take 8 or 16 KiB of L1 for this many inputs.
constexpr int kChunkDepth = kLanes == 16 ? 256 : 512;
static_assert(kChunkDepth % kMaxGroupSize == 0);

// One row's chunk of inputs, in blocks of `Size`.
template <int Size>
struct Int8Chunk {
  static constexpr int kBlocks = kChunkDepth / Size;

  int8_t codes[kBlocks][Size];
  float scales[kBlocks];
  // Times a stored zero point, this is what that zero point adds to the block's dot product.
  float corrections[kBlocks];
};

// Rounds `count` values, and fills the rest of the block with zeros.
template <class Codes, int Size>
MBUILD_INLINE void round_block(const float* from, int64_t count, Int8Chunk<Size>& to, int block) {
  constexpr int kVectors = Size / kLanes;
  float padded[Size];
  if (count < Size) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<const float*>(std::memcpy(padded, from, max_of(count, 0) * sizeof(float)));
  }

  // Compared as integers, a NaN is the largest magnitude, and so reaches the result.
  Ints magnitudes{};
  MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) {
    const Ints bits = load_as<Ints>(from + v * kLanes) & 0x7fffffff;
    magnitudes = bits > magnitudes ? bits : magnitudes;
  }
  magnitudes = across_lanes(magnitudes, [](Ints a, Ints b) { return a > b ? a : b; });
  const Floats largest = (Floats)magnitudes;
  const Floats inverse = largest > 0x1p-120f ? 127 / largest : Floats{};

  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats sums{};
  uint32_t rounded[Size];
  MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) {
    const Floats shifted = load(from + v * kLanes) * inverse + kRounder;
    sums += shifted - kRounder;
    std::memcpy(rounded + v * kLanes, &shifted, sizeof shifted);
  }
  int8_t codes[Size];
  for (int i = 0; i < Size; ++i) codes[i] = static_cast<int8_t>(rounded[i]);
  if constexpr (Codes::kPerByte == 2) {
    // Four bytes of a weight hold the even inputs in their low nibbles, and the odd in their high.
    using Sixteen = int8_t __attribute__((vector_size(16)));
    MBUILD_UNROLLED(int i = 0; i < Size; i += 16) {
      const Sixteen in_order = load_as<Sixteen>(codes + i);
      const Sixteen sorted = __builtin_shufflevector(in_order, in_order, 0, 2, 4, 6, 1, 3, 5, 7, 8,
                                                     10, 12, 14, 9, 11, 13, 15);
      std::memcpy(codes + i, &sorted, sizeof sorted);
    }
  }
  std::memcpy(to.codes[block], codes, Size);
  to.scales[block] = largest[0] / 127;
  to.corrections[block] = sum_lanes(sums) * (-1.0f / Codes::kZeroPointSteps);
}

}  // namespace
}  // namespace mbuild
