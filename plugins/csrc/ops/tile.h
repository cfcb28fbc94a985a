// The register tile behind GEMM and attention: a few rows of activations times a few panels.
//
// Each output is one chain of multiply-adds over the inputs in order, whatever the tile's shape and
// however the inputs are cut into blocks. That is what makes the kernels batch-invariant.
//
// A panel is 16 outputs of a weight, a quad is 4 inputs, and a slice is kSliceDepth inputs.
// An instruction set provides:
//   Operand, OperandVector       the multiplier's input type: float, or pairs of BF16
//   kSliceDepth                  the inputs that one dot_add consumes
//   store_operands               converts float activations to operands
//   broadcast_slice, load_slice  load a slice of a row, and of kLanes outputs of a panel
//   kFp8Gain                     the factor that undoes the scaling in its FP8 load_slice
//   kTileRows, tile_panels       the shapes that fit its registers
//   kMaxBlockRows                the rows that share one pass over the weights
//   upcast_from_rows             the rows from which weights are converted once, not in each tile
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

constexpr int kPanelParts = kPanelWidth / kLanes;
constexpr int kQuadSlices = kQuad / kSliceDepth;
constexpr int kQuadElements = kQuad * kPanelWidth;

template <int Rows, int PanelCount>
struct Tile {
  static constexpr int kVectors = PanelCount * kPanelParts;
  Floats sums[Rows][kVectors];

  MBUILD_INLINE void start(const float* from, int64_t stride, bool resume) {
    MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
      MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) {
        sums[r][v] = resume ? load(from + r * stride + v * kLanes) : Floats{};
      }
    }
  }

  MBUILD_INLINE void finish(float* to, int64_t stride) const {
    MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
      MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) store(to + r * stride + v * kLanes, sums[r][v]);
    }
  }

  // to = sums * scales, added to what `to` holds if `resume` is set.
  MBUILD_INLINE void finish_scaled(float* to, int64_t stride, const float* scales,
                                   bool resume) const {
    MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
      MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) {
        float* at = to + r * stride + v * kLanes;
        store(at,
              multiply_add(sums[r][v], load(scales + v * kLanes), resume ? load(at) : Floats{}));
      }
    }
  }

  // Adds rows[r * RowStride + i] * panel_at(p)[i] over `quads` quads of inputs i.
  // `prefetch(quad)` runs once a quad, which spreads memory requests among the arithmetic.
  template <int RowStride, class PanelAt, class Prefetch>
  MBUILD_INLINE void accumulate(const Operand* rows, const PanelAt& panel_at, int64_t quads,
                                const Prefetch& prefetch) {
#pragma GCC unroll 1
    for (int64_t quad = 0; quad < quads; ++quad) {
      prefetch(quad);
      MBUILD_UNROLLED(int slice = 0; slice < kQuadSlices; ++slice) {
        add_slice(
            [&](int r) __attribute__((always_inline)) {
              return broadcast_slice(rows + r * RowStride + quad * kQuad + slice * kSliceDepth);
            },
            [&](int v) __attribute__((always_inline)) {
              return load_slice(panel_at(v / kPanelParts) + quad * kQuadElements, slice,
                                v % kPanelParts);
            });
      }
    }
  }

 private:
  // Of AVX2's 16 registers, a wide tile leaves enough to hold its rows, but not its weights.
  static constexpr bool kHoldsRows = kLanes == 8 && (Rows + 1) * kVectors > 14;

  template <class RowAt, class WeightsAt>
  MBUILD_INLINE void add_slice(const RowAt& row_at, const WeightsAt& weights_at) {
    OperandVector held[kHoldsRows ? Rows : kVectors];
    if constexpr (kHoldsRows) {
      MBUILD_UNROLLED(int r = 0; r < Rows; ++r) held[r] = row_at(r);
      MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) {
        const OperandVector weights = weights_at(v);
        MBUILD_UNROLLED(int r = 0; r < Rows; ++r)
        sums[r][v] = dot_add(held[r], weights, sums[r][v]);
      }
    } else {
      MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) held[v] = weights_at(v);
      MBUILD_UNROLLED(int r = 0; r < Rows; ++r) {
        const OperandVector x = row_at(r);
        MBUILD_UNROLLED(int v = 0; v < kVectors; ++v) sums[r][v] = dot_add(x, held[v], sums[r][v]);
      }
    }
    // A full tile leaves no register to carry a load over to the next slice: make it reload.
    if constexpr (Rows > 4 || kHoldsRows) asm volatile("" ::: "memory");
  }
};

// Covers [first, end) with calls of body(Count<width>, panel), in the widest tiles that fit.
template <int Width, class Body>
MBUILD_INLINE void for_each_tile(int64_t first, int64_t end, const Body& body) {
  for (; first + Width <= end; first += Width) body(Count<Width>{}, first);
  if constexpr (Width > 1) for_each_tile<Width / 2>(first, end, body);
}

// Prefetches the quad of a panel that starts `offset` bytes past `base`.
template <class Weight, int Level>
MBUILD_INLINE void prefetch_quad(const void* base, int64_t offset) {
  prefetch_bytes<Level>(base, offset, kQuadElements * sizeof(Weight));
}

}  // namespace
}  // namespace mbuild
