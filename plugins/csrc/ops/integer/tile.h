// The register tile of the integer GEMM: a few rows of int8 activations times a few vectors of
// outputs, over one chunk of the inputs.
//
// A block's dot product is exact. Each output then adds its blocks in order, whatever the tile.
#pragma once

#include "ops/integer/activations.h"
#include "ops/integer/codes.h"

namespace mbuild {
namespace {

// Of 16 registers, 6 rows of 2 vectors take 12 for sums, and of 32, 6 rows of 4 take 24.
constexpr int kIntegerTileRows = 6, kIntegerTileVectors = kRegisters / 8;
// A tile's unpacked weights take 8 or 16 KiB of L1 for this many inputs.
constexpr int kChunkDepth = kLanes == 16 ? 256 : 512;
static_assert(kChunkDepth % kMaxGroupSize == 0);

// One panel's scales and zero points for a chunk, as [group][16].
struct ChunkScales {
  static constexpr int kValues = kChunkDepth / 16 * kPanelWidth;
  float scales[kValues], zero_points[kValues];
};

// Weights as they are stored, which a tile unpacks in registers.
template <class Codes, int Size>
struct StoredCodes {
  static constexpr int kBlockBytes = Size / Codes::kPerByte * kPanelWidth;
  // Hardware prefetchers stop at the end of each 4 KiB page.
  static constexpr int kPrefetchBytes = 2048;

  MBUILD_INLINE Bytes load(int vector, int quad, int plane) const {
    const int output = vector * kLanes;
    return Codes::load(block + output / kPanelWidth * panel_bytes + output % kPanelWidth * kQuad,
                       quad, plane);
  }

  template <int Vectors>
  MBUILD_INLINE void advance() {
    constexpr int kPanels = ceil_div(Vectors * kLanes, kPanelWidth);
    MBUILD_UNROLLED(int panel = 0; panel < kPanels; ++panel) {
      prefetch_bytes(block, panel * panel_bytes + kPrefetchBytes, kBlockBytes);
    }
    block += kBlockBytes;
  }

  const uint8_t* block;
  int64_t panel_bytes;
};

// Weights that were unpacked once for many rows, as [block][vector][quad][plane].
template <class Codes, int Size>
struct UnpackedCodes {
  static constexpr int kPerVector = Size / kQuad * Codes::kPlanes;

  MBUILD_INLINE Bytes load(int vector, int quad, int plane) const {
    return block[vector * kPerVector + quad * Codes::kPlanes + plane];
  }

  template <int Vectors>
  MBUILD_INLINE void advance() {
    block += Vectors * kPerVector;
  }

  const Bytes* block;
};

// What the tiles of one chunk share.
struct Chunk {
  const ChunkScales* panels;
  int64_t first_lane;  // where in its panel the tile starts
  int64_t blocks;
  int blocks_per_group_shift;
};

// Adds to sums[row][SumStride]. A row of `x` has kChunkDepth / Size blocks.
template <int Rows, int Vectors, int Planes, int SumStride, int Size, class Source>
__attribute__((noinline)) void run_integer_tile(const Int8Block<Size>* x, Source weights,
                                                const Chunk chunk, float* sums) {
  constexpr int kRowStride = kChunkDepth / Size;
#pragma GCC unroll 1
  for (int64_t block = 0; block < chunk.blocks; ++block, ++x) {
    Ints dots[Rows][Vectors * Planes];
    MBUILD_UNROLLED(int quad = 0; quad < Size / kQuad; ++quad) {
      Bytes codes[Vectors * Planes];
      MBUILD_UNROLLED(int i = 0; i < Vectors * Planes; ++i) {
        codes[i] = weights.load(i / Planes, quad, i % Planes);
      }
      MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
        const Bytes four =
            (Bytes)(Ints{} + load_as<int32_t>(x[r * kRowStride].codes + quad * kQuad));
        MBUILD_UNROLLED(int i = 0; i < Vectors * Planes; ++i) {
          dots[r][i] = quad ? dot_bytes(codes[i], four, dots[r][i]) : dot_bytes(codes[i], four);
        }
      }
    }
    weights.template advance<Vectors>();

    const int64_t group = (block >> chunk.blocks_per_group_shift) * kPanelWidth + chunk.first_lane;
    MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
      const Floats scale = splat(x[r * kRowStride].scale);
      const Floats correction = splat(x[r * kRowStride].correction);
      MBUILD_UNROLLED(int v = 0; v < Vectors; ++v) {
        const ChunkScales& panel = chunk.panels[v * kLanes / kPanelWidth];
        const int64_t lane = group + v * kLanes % kPanelWidth;
        Ints dot = finish_dots(dots[r][v * Planes], 1);
        if constexpr (Planes == 2) dot += finish_dots(dots[r][v * Planes + 1], 16);
        const Floats exact =
            multiply_add(load(panel.zero_points + lane), correction, to_floats(dot));
        float* sum = sums + r * SumStride + v * kLanes;
        store(sum, multiply_add(exact, load(panel.scales + lane) * scale, load(sum)));
      }
      // A full tile leaves no register to carry a load over to the next row: make it reload.
      if constexpr (Rows > 2) asm volatile("" ::: "memory");
    }
  }
}

}  // namespace
}  // namespace mbuild
