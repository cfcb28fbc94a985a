// RoPE and online softmax over pages of keys and values, for both attention ops.
//
// In a page, a head's keys are one panel (16 tokens as outputs, head_dim inputs) and its values are
// head_dim / 16 panels (channels as outputs, 16 tokens as inputs). A masked key adds exactly zero,
// so a row's bits do not depend on which rows share its tile.
#pragma once

#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kBlockPages = 8;
constexpr int kBlockKeys = kBlockPages * kPageTokens;
constexpr int kQueryStride = kMaxHeadDim + kCacheLine / sizeof(Operand);

// One head of one token, with its running softmax.
struct alignas(kCacheLine) Query {
  Operand operands[kQueryStride];
  float weighted[kMaxHeadDim];
  Floats total;
  float peak;
  int32_t first_key, last_key;
};
constexpr int kQueryOperands = sizeof(Query) / sizeof(Operand);
constexpr int kQueryFloats = sizeof(Query) / sizeof(float);

MBUILD_INLINE void rotate(const float* x, const float* rotary, int64_t dim, float* out) {
  const int64_t half = dim / 2;
  for_each_vector(half, [&](int64_t i, int count) {
    const Floats cos = load(rotary + i, count), sin = load(rotary + half + i, count);
    const Floats low = load(x + i, count), high = load(x + half + i, count);
    store(out + i, low * cos - high * sin, count);
    store(out + half + i, high * cos + low * sin, count);
  });
}

// `Scattered` pages are prefetched, since they defeat the hardware's prefetcher.
template <class Cache, bool Scattered>
class Softmax {
 public:
  explicit Softmax(int64_t dim) : dim_(dim) {}

  void start(const float* rotated, float scale, int32_t first_key, int32_t last_key,
             Query& query) const {
    for (int64_t i = 0; i < dim_; i += kLanes) {
      store_operands(query.operands + i, load(rotated + i) * scale);
      store(query.weighted + i, Floats{});
    }
    query.total = Floats{};
    query.peak = -3e38f;  // finite, so that a wholly masked block rescales by exp(0)
    query.first_key = first_key;
    query.last_key = last_key;
  }

  // Attends over pages [page, end_page), in blocks aligned to absolute positions.
  template <class PageAt>
  void attend(Query* queries, int64_t count, int64_t page, int64_t end_page,
              const PageAt& page_at) const {
    while (page < end_page) {
      const int64_t pages = min_of(end_page, round_up(page + 1, kBlockPages)) - page;
      // The second half is the next block, to prefetch. Past the end, the last page stands in.
      const Cache* block[2 * kBlockPages];
      for (int64_t i = 0; i < 2 * pages; ++i) block[i] = page_at(min_of(page + i, end_page - 1));
      for (int64_t q = 0; q < count; q += kTileRows) {
        with_rows<kTileRows>(min_of(kTileRows, count - q), [&]<int Rows>(Count<Rows>) {
          attend_block<Rows>(queries + q, block, pages, page * kPageTokens);
        });
      }
      page += pages;
    }
  }

  static void finish(const Query& query, float gain, int64_t channels, float* out) {
    const float scale = gain / sum_lanes(query.total);
    for_each_vector(channels, [&](int64_t i, int count) {
      store(out + i, load(query.weighted + i) * scale, count);
    });
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void attend_block(Query* queries, const Cache* const* block,
                                              int64_t pages, int32_t first_key) const {
    constexpr int kWidest = tile_panels(Rows, std::is_same_v<Cache, Fp8>);
    constexpr int64_t kPageQuads = kPageTokens / kQuad;
    alignas(kCacheLine) float scores[Rows * kBlockKeys];
    alignas(kCacheLine) Operand weights[Rows * kBlockKeys];
    const int64_t values = kPageTokens * dim_;

    // Reading a page's keys prefetches its values. Reading its values prefetches the keys of a page
    // in the next block.
    for_each_tile<kWidest>(0, pages, [&]<int Width>(Count<Width>, int64_t page) {
      const Cache* panels[Width];
      MBUILD_UNROLLED(int i = 0; i < Width; ++i) panels[i] = block[page + i];
      Tile<Rows, Width> tile;
      tile.start(nullptr, 0, false);
      tile.template accumulate<kQueryOperands>(
          queries->operands, [&](int i) { return panels[i]; }, dim_ / kQuad,
          [&](int64_t quad) {
            MBUILD_UNROLLED(int i = 0; i < Width; ++i) prefetch_page(panels[i] + values, quad);
          });
      tile.finish(scores + page * kPageTokens, kBlockKeys);
    });

    for (int r = 0; r < Rows; ++r) {
      update_softmax(queries[r], first_key, pages * kPageTokens, scores + r * kBlockKeys,
                     weights + r * kBlockKeys);
    }

    for_each_tile<kWidest>(0, dim_ / kPanelWidth, [&]<int Width>(Count<Width>, int64_t panel) {
      Tile<Rows, Width> tile;
      tile.start(queries->weighted + panel * kPanelWidth, kQueryFloats, true);
      for (int64_t page = 0; page < pages; ++page) {
        const Cache* first = block[page] + values + panel * kPageQuads * kQuadElements;
        const Cache* next = block[pages + page] + panel * kPageQuads * kQuadElements;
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

  static MBUILD_INLINE void prefetch_page(const Cache* panel, int64_t quad) {
    if constexpr (Scattered) prefetch_quad<Cache, kL2>(panel, quad * kQuadElements * sizeof(Cache));
  }

  // Turns a block's scores into weights, and rescales what the query has summed so far.
  void update_softmax(Query& query, int32_t first_key, int64_t count, float* scores,
                      Operand* weights) const {
    for (int64_t i = 0; i < min_of(count, query.first_key - first_key); ++i) scores[i] = -INFINITY;
    for (int64_t i = query.last_key + 1 - first_key; i < count; ++i) scores[i] = -INFINITY;

    Floats peaks = splat(query.peak);
    for (int64_t i = 0; i < count; i += kLanes) peaks = maximum(peaks, load(scores + i));
    const float peak = max_lanes(peaks);
    Floats total = query.total;
    if (peak != query.peak) {
      const Floats decay = exp_nonpositive(splat(query.peak - peak));
      for (int64_t i = 0; i < dim_; i += kLanes) {
        store(query.weighted + i, load(query.weighted + i) * decay);
      }
      total *= decay;
      query.peak = peak;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weight = exp_nonpositive(load(scores + i) - peak);
      store_operands(weights + i, weight);
      total += weight;
    }
    query.total = total;
  }

  const int64_t dim_;
};

}  // namespace
}  // namespace mbuild
