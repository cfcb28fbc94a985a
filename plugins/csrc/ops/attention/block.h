// Attention over one block of keys, on the GEMM's register tiles.
#pragma once

#include "ops/attention/query.h"
#include "ops/prefetcher.h"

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
    for (int64_t tiles = ceil_div(count_, kTileRows), first = 0; tiles > 0; --tiles) {
      const int64_t height = ceil_div(count_ - first, tiles);
      with_rows<kTileRows>(height, [&]<int Rows>(Count<Rows>) {
        // Only an image's pages are float32, and they stay in the cache.
        if constexpr (!std::is_same_v<Cache, float>) {
          if (first == 0) return attend<Rows, true>(queries_, block);
        }
        attend<Rows, false>(queries_ + first, block);
      });
      first += height;
    }
  }

 private:
  static constexpr int kQuadBytes = kQuadElements * sizeof(Cache);
  using Ahead = PagePrefetcher<Cache, kQuadBytes>;

  // The first tile of a block reads it from memory, and so prefetches.
  template <int Rows, bool First>
  __attribute__((noinline)) void attend(Query* queries, const KeyBlock<Cache>& block) const {
    alignas(kCacheLine) float scores[Rows * kBlockKeys];
    alignas(kCacheLine) Operand weights[Rows * kBlockKeys];
    multiply_keys<Rows, First>(queries, block, scores);
    for (int r = 0; r < Rows; ++r) {
      weigh(queries[r], block.first_key, block.pages * kPageTokens, value_dim_,
            scores + r * kBlockKeys, weights + r * kBlockKeys);
    }
    multiply_values<Rows, First>(queries, block, weights);
  }

  // Prefetches the block's values. It also requests each page's keys a second time, just ahead,
  // since a core drops prefetches while too many are pending. On Zen 3 that gains a sixth.
  template <int Rows, bool First>
  MBUILD_INLINE void multiply_keys(const Query* queries, const KeyBlock<Cache>& block,
                                   float* scores) const {
    constexpr int kWidest = tile_panels(Rows, std::is_same_v<Cache, Fp8>);
    Ahead values(block.values, block.pages);
    for_each_tile<kWidest>(0, block.pages, [&]<int Width>(Count<Width>, int64_t page) {
      const Cache *keys[Width], *soon[Width];
      MBUILD_UNROLLED(int i = 0; i < Width; ++i) {
        keys[i] = block.keys[page + i];
        soon[i] = page + Width + i < block.pages ? block.keys[page + Width + i] : block.values[i];
      }
      Tile<Rows, Width> tile;
      tile.start(nullptr, 0, false);
      tile.template accumulate<kQueryOperands>(
          queries->operands, [&](int i) { return keys[i]; }, key_dim_ / kQuad,
          [&](int64_t quad) __attribute__((always_inline)) {
            MBUILD_UNROLLED(int i = 0; First && i < Width; ++i) {
              values.request();
              prefetch_quad<Cache, kL2>(soon[i], quad * kQuadBytes);
            }
          });
      tile.finish(scores + page * kPageTokens, kBlockKeys);
    });
  }

  // Prefetches the next block's keys.
  template <int Rows, bool First>
  MBUILD_INLINE void multiply_values(Query* queries, const KeyBlock<Cache>& block,
                                     const Operand* weights) const {
    constexpr int kWidest = tile_panels(Rows, std::is_same_v<Cache, Fp8>);
    constexpr int64_t kPageQuads = kPageTokens / kQuad, kPanelElements = kPageQuads * kQuadElements;
    Ahead next_keys(block.next_keys, block.pages);
    for_each_tile<kWidest>(
        0, value_dim_ / kPanelWidth, [&]<int Width>(Count<Width>, int64_t panel) {
          Tile<Rows, Width> tile;
          tile.start(queries->weighted + panel * kPanelWidth, kQueryFloats, true);
          for (int64_t page = 0; page < block.pages; ++page) {
            const Cache* first = block.values[page] + panel * kPanelElements;
            tile.template accumulate<kBlockKeys>(
                weights + page * kPageTokens, [=](int i) { return first + i * kPanelElements; },
                kPageQuads,
                [&](int64_t) __attribute__((always_inline)) {
                  MBUILD_UNROLLED(int i = 0; First && i < Width; ++i) next_keys.request();
                });
          }
          tile.finish(queries->weighted + panel * kPanelWidth, kQueryFloats);
        });
  }

  Query* const queries_;
  const int64_t count_, key_dim_, value_dim_;
};

}  // namespace
}  // namespace mbuild
