// Attention over one block of keys, on the GEMM's register tiles.
#pragma once

#include "ops/attention/query.h"

namespace mbuild {
namespace {

template <class Cache>
class BlockAttention {
 public:
  // A block starts and ends at a multiple of this many pages.
  static constexpr int kPageMultiple = 1;
  // This many queries past the last may be read and written.
  static constexpr int kSpareQueries = 0;

  static size_t scratch_bytes(int64_t /*key_dim*/, int64_t /*value_dim*/) { return 0; }

  BlockAttention(Query* queries, int64_t count, int64_t key_dim, int64_t value_dim,
                 void* /*scratch*/)
      : queries_(queries), count_(count), key_dim_(key_dim), value_dim_(value_dim) {}

  // Tiles of near-equal height keep the multipliers busier than a short last one.
  void attend(const KeyBlock<Cache>& block) const {
    // The tiles prefetch only as many pages as this block has.
    for (int page = block.pages; page < kBlockPages; ++page) {
      prefetch_bytes<kL2>(block.next_keys[page], 0, kPageTokens * key_dim_ * sizeof(Cache));
    }
    for (int64_t tiles = ceil_div(count_, kTileRows), first = 0; tiles > 0; --tiles) {
      const int64_t height = ceil_div(count_ - first, tiles);
      with_rows<kTileRows>(height,
                           [&]<int Rows>(Count<Rows>) { attend<Rows>(queries_ + first, block); });
      first += height;
    }
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void attend(Query* queries, const KeyBlock<Cache>& block) const {
    constexpr int kWidest = tile_panels(Rows, std::is_same_v<Cache, Fp8>);
    constexpr int64_t kPageQuads = kPageTokens / kQuad;
    alignas(kCacheLine) float scores[Rows * kBlockKeys];
    alignas(kCacheLine) Operand weights[Rows * kBlockKeys];

    // Reading a page's keys prefetches its values. Reading its values prefetches the keys of a page
    // in the next block.
    for_each_tile<kWidest>(0, block.pages, [&]<int Width>(Count<Width>, int64_t page) {
      const Cache *keys[Width], *values[Width];
      MBUILD_UNROLLED(int i = 0; i < Width; ++i) {
        keys[i] = block.keys[page + i];
        values[i] = block.values[page + i];
      }
      Tile<Rows, Width> tile;
      tile.start(nullptr, 0, false);
      tile.template accumulate<kQueryOperands>(
          queries->operands, [&](int i) { return keys[i]; }, key_dim_ / kQuad,
          [&](int64_t quad) {
            MBUILD_UNROLLED(int i = 0; i < Width; ++i) prefetch_page(values[i], quad);
          });
      tile.finish(scores + page * kPageTokens, kBlockKeys);
    });

    for (int r = 0; r < Rows; ++r) {
      weigh(queries[r], block.first_key, block.pages * kPageTokens, value_dim_,
            scores + r * kBlockKeys, weights + r * kBlockKeys);
    }

    for_each_tile<kWidest>(
        0, value_dim_ / kPanelWidth, [&]<int Width>(Count<Width>, int64_t panel) {
          Tile<Rows, Width> tile;
          tile.start(queries->weighted + panel * kPanelWidth, kQueryFloats, true);
          for (int64_t page = 0; page < block.pages; ++page) {
            const Cache* first = block.values[page] + panel * kPageQuads * kQuadElements;
            const Cache* next = block.next_keys[page] + panel * kPageQuads * kQuadElements;
            tile.template accumulate<kBlockKeys>(
                weights + page * kPageTokens,
                [=](int i) { return first + i * kPageQuads * kQuadElements; }, kPageQuads,
                [=](int64_t quad) {
                  MBUILD_UNROLLED(int i = 0; i < Width; ++i) prefetch_page(next, quad * Width + i);
                });
          }
          tile.finish(queries->weighted + panel * kPanelWidth, kQueryFloats);
        });
  }

  // Only an image's pages are float32, and they lie in order, as the hardware's prefetcher expects.
  static MBUILD_INLINE void prefetch_page(const Cache* panel, int64_t quad) {
    if constexpr (!std::is_same_v<Cache, float>) {
      prefetch_quad<Cache, kL2>(panel, quad * kQuadElements * sizeof(Cache));
    }
  }

  Query* const queries_;
  const int64_t count_, key_dim_, value_dim_;
};

}  // namespace
}  // namespace mbuild
