// The use of AMX's eight tiles: 0 to 3 hold sums, 4 and 5 rows of x, and 6 and 7 weights.
//
// A panel of BF16 is already in a weight tile's layout. A row's result does not depend on the
// tile's other rows, and every path cuts the inputs into the same steps, so the kernels are
// batch-invariant provided that even a lone row goes through the tiles.
#pragma once

#include "ops/prefetcher.h"
#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kAmxRows = 16;
// One instruction multiplies this many BF16 inputs.
constexpr int kStepDepth = 32;
constexpr int kStepElements = kStepDepth * kPanelWidth;

// Gives the tiles their shapes for as long as it lives.
class TileShapes {
 public:
  // `depth_bytes` is how much of a row of x one instruction multiplies.
  explicit TileShapes(int64_t rows, int depth_bytes = kStepDepth * sizeof(Bf16)) {
    struct alignas(kCacheLine) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = tile == 4 || tile == 5 ? depth_bytes : kCacheLine;
      config.rows[tile] = tile < 6 ? min_of(rows, kAmxRows) : depth_bytes / 4;
    }
    tile_configure(&config);
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() { tile_release(); }
};

// One or two tiles of rows, times two panels.
struct TileProduct {
  const Bf16* x;
  int64_t x_stride;
  const Bf16 *left, *right;
  int64_t steps;
  float* sums;
  int64_t sums_stride;
  bool resume;

  // `between` runs once a step, on the vector units, while the tiles are busy.
  template <bool Streamed, class Between>
  MBUILD_INLINE void run(int64_t rows, const Between& between) const {
    rows > kAmxRows ? run<true, Streamed>(between) : run<false, Streamed>(between);
  }

  template <bool Tall, bool Streamed, class Between>
  MBUILD_INLINE void run(const Between& between) const {
    const auto each_sum = [&](const auto& body) __attribute__((always_inline)) {
      body(Count<0>{}, sums);
      body(Count<1>{}, sums + kPanelWidth);
      if constexpr (Tall) {
        body(Count<2>{}, sums + kAmxRows * sums_stride);
        body(Count<3>{}, sums + kAmxRows * sums_stride + kPanelWidth);
      }
    };
    each_sum([&]<int Tile>(Count<Tile>, float* at) {
      resume ? tile_load<Tile>(at, sums_stride * sizeof(float)) : tile_zero<Tile>();
    });
    for (int64_t step = 0; step < steps; ++step) {
      tile_load<4, Streamed>(x + step * kStepDepth, x_stride * sizeof(Bf16));
      tile_load<6>(left + step * kStepElements, kCacheLine);
      tile_dot_bf16<0, 4, 6>();
      tile_load<7>(right + step * kStepElements, kCacheLine);
      tile_dot_bf16<1, 4, 7>();
      if constexpr (Tall) {
        tile_load<5, Streamed>(x + kAmxRows * x_stride + step * kStepDepth,
                               x_stride * sizeof(Bf16));
        tile_dot_bf16<2, 5, 6>();
        tile_dot_bf16<3, 5, 7>();
      }
      between();
    }
    each_sum([&]<int Tile>(Count<Tile>, float* at) {
      tile_store<Tile>(at, sums_stride * sizeof(float));
    });
  }
};

// Copies quads of a BF16 or FP8 panel, as BF16.
template <class Element>
MBUILD_INLINE void copy_quads(const Element* from, int64_t quads, Bf16* to) {
  for (int64_t i = 0; i < quads * kQuadElements; i += kQuadElements) {
    MBUILD_UNROLLED(int slice = 0; slice < kQuadSlices; ++slice) {
      const OperandVector pairs = load_slice(from + i, slice, 0);
      std::memcpy(to + i + slice * kSliceDepth * kPanelWidth, &pairs, sizeof pairs);
    }
  }
}

}  // namespace
}  // namespace mbuild
