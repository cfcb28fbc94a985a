// The register tile of the integer GEMM: a few rows of int8 activations times a few vectors of
// outputs, over one chunk of the inputs.
//
// A block's dot product is exact. Each output then adds its blocks in order, whatever the tile.
#pragma once

#include "ops/gemm/tasks.h"
#include "ops/integer/activations.h"
#include "ops/integer/codes.h"

namespace mbuild {
namespace {

// Of 16 registers, 6 rows of 2 vectors take 12 for sums, and of 32, 6 rows of 4 take 24.
constexpr int kIntegerTileRows = 6, kIntegerTileVectors = kRegisters / 8;

// One panel's scales and zero points for a chunk, as [group][16].
struct ChunkScales {
  static constexpr int kValues = kChunkDepth / 16 * kPanelWidth;
  float scales[kValues], zero_points[kValues];
};

// Weights as they are stored, which a tile unpacks in registers.
template <class Codes, int Size>
struct StoredCodes {
  static constexpr int kBlockBytes = Size / Codes::kPerByte * kPanelWidth;

  MBUILD_INLINE Bytes load(int vector, int quad, int plane) const {
    const int output = vector * kLanes;
    return Codes::load(block + offsets[output / kPanelWidth] + output % kPanelWidth * kQuad, quad,
                       plane);
  }

  template <int Vectors>
  MBUILD_INLINE void advance() {
    constexpr int kPanels = ceil_div(Vectors * kLanes, kPanelWidth);
    MBUILD_UNROLLED(int panel = 0; panel < kPanels; ++panel) {
      // On Zen 4, four panels stream a third faster through L2, and a single one through L1.
      prefetch_bytes<kPanels == 1 ? kL1 : kL2>(block, offsets[panel] + ahead, kBlockBytes);
    }
    block += kBlockBytes;
  }

  const uint8_t* block;
  int64_t offsets[kTaskWidth / kPanelWidth];  // from the first panel to each
  // How far ahead to prefetch, in bytes. Hardware prefetchers stop at the end of each 4 KiB page.
  int64_t ahead;
};

// Weights that were unpacked once for many rows, as [block][vector][quad][plane].
template <int Planes, int Size, class Ahead>
struct UnpackedCodes {
  static constexpr int kPerVector = Size / kQuad * Planes;

  MBUILD_INLINE Bytes load(int vector, int quad, int plane) const {
    return block[vector * kPerVector + quad * Planes + plane];
  }

  template <int Vectors>
  MBUILD_INLINE void advance() {
    block += Vectors * kPerVector;
    ahead.request();
  }

  const Bytes* block;
  Ahead& ahead;  // prefetches the next chunk's stored weights
};

// What the tiles of one chunk share.
struct Chunk {
  const ChunkScales* panels;
  int64_t first_lane;  // where in its panel the tile starts
  int64_t blocks;
  int blocks_per_group_shift;
};

// Adds to sums[row][SumStride].
template <int Rows, int Vectors, int Planes, int SumStride, int Size, class Source>
__attribute__((noinline)) void run_integer_tile(const Int8Chunk<Size>* x, Source weights,
                                                const Chunk chunk, float* sums) {
#pragma GCC unroll 1
  for (int64_t block = 0; block < chunk.blocks; ++block) {
    Ints dots[Rows][Vectors * Planes];
    MBUILD_UNROLLED(int quad = 0; quad < Size / kQuad; ++quad) {
      Bytes codes[Vectors * Planes];
      MBUILD_UNROLLED(int i = 0; i < Vectors * Planes; ++i) {
        codes[i] = weights.load(i / Planes, quad, i % Planes);
      }
      MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
        const Bytes four = (Bytes)(Ints{} + load_as<int32_t>(x[r].codes[block] + quad * kQuad));
        MBUILD_UNROLLED(int i = 0; i < Vectors * Planes; ++i) {
          dots[r][i] = quad ? dot_bytes(codes[i], four, dots[r][i]) : dot_bytes(codes[i], four);
        }
      }
    }
    weights.template advance<Vectors>();

    const int64_t group = (block >> chunk.blocks_per_group_shift) * kPanelWidth + chunk.first_lane;
    MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
      const Floats scale = splat(x[r].scales[block]);
      const Floats correction = splat(x[r].corrections[block]);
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
