// Attention over one block of keys, on AMX. ops/attention/block.h describes the members.
#pragma once

#include "ops/amx/tiles.h"
#include "ops/attention/query.h"

namespace mbuild {
namespace {

template <class Cache>
class BlockAttention {
 public:
  // One step multiplies by the values of two pages.
  static constexpr int kPageMultiple = 2;
  static constexpr int kSpareQueries = kAmxRows;

  static size_t scratch_bytes(int64_t key_dim, int64_t value_dim) {
    return kBlockKeys * (value_dim + round_up(key_dim, kStepDepth)) * sizeof(Bf16);
  }

  BlockAttention(Query* queries, int64_t count, int64_t key_dim, int64_t value_dim, void* scratch)
      : shapes_(count),
        queries_(queries),
        count_(count),
        key_dim_(key_dim),
        value_dim_(value_dim),
        values_(static_cast<Bf16*>(scratch)),
        keys_(values_ + kBlockKeys * value_dim) {
    for (int64_t q = 0; key_dim % kStepDepth && q < count; ++q) {
      std::memset(queries[q].operands + key_dim, 0, kPanelWidth * sizeof(Bf16));
    }
  }

  void attend(const KeyBlock<Cache>& block) const {
    constexpr int kRows = 2 * kAmxRows;
    alignas(kCacheLine) float scores[kRows * kBlockKeys];
    alignas(kCacheLine) Bf16 weights[kRows * kBlockKeys];
    const int64_t key_steps = ceil_div(key_dim_, kStepDepth), pairs = block.pages / 2;
    const int64_t steps = pairs * (key_steps + ceil_div(value_dim_, 2 * kPanelWidth));
    Ahead ahead([&](int i) { return block.next_keys[i]; }, block.page_bytes,
                ceil_div(count_, kRows) * steps + block.pages * value_dim_ / kPanelWidth);
    const auto between = [&]() __attribute__((always_inline)) { ahead.request(); };
    const Bf16* keys[kBlockPages];
    for (int page = 0; page < block.pages; ++page) keys[page] = keys_of(block, page);

    for (int64_t first = 0; first < count_; first += kRows) {
      Query* queries = queries_ + first;
      const int64_t rows = min_of(kRows, count_ - first);
      for (int page = 0; page < block.pages; page += 2) {
        const TileProduct product{queries->operands, kQueryOperands, keys[page],
                                  keys[page + 1],    key_steps,      scores + page * kPageTokens,
                                  kBlockKeys,        false};
        product.run<false>(rows, between);
      }
      for (int64_t r = 0; r < rows; ++r) {
        weigh(queries[r], block.first_key, block.pages * kPageTokens, value_dim_,
              scores + r * kBlockKeys, weights + r * kBlockKeys);
      }
      if (first == 0) gather_values(block, ahead);
      for (int64_t channel = 0; channel < value_dim_; channel += 2 * kPanelWidth) {
        const int64_t right = min_of(channel + kPanelWidth, value_dim_ - kPanelWidth);
        const TileProduct product{weights,
                                  kBlockKeys,
                                  values_ + channel * kBlockKeys,
                                  values_ + right * kBlockKeys,
                                  pairs,
                                  queries->weighted + channel,
                                  kQueryFloats,
                                  true};
        product.run<false>(rows, between);
      }
    }
  }

 private:
  using Ahead = Prefetcher<kBlockPages>;

  // Returns a page's keys as whole steps of BF16.
  const Bf16* keys_of(const KeyBlock<Cache>& block, int page) const {
    if constexpr (std::is_same_v<Cache, Bf16>) {
      if (key_dim_ % kStepDepth == 0) return block.keys[page];
    }
    Bf16* to = keys_ + page * kPageTokens * round_up(key_dim_, kStepDepth);
    copy_quads(block.keys[page], key_dim_ / kQuad, to);
    if (key_dim_ % kStepDepth) std::memset(to + key_dim_ * kPageTokens, 0, kStepElements);
    return to;
  }

  // Joins the pages' values into one panel for each 16 channels.
  void gather_values(const KeyBlock<Cache>& block, Ahead& ahead) const {
    for (int page = 0; page < block.pages; ++page) {
      for (int64_t channel = 0; channel < value_dim_; channel += kPanelWidth) {
        ahead.request();
        copy_quads(block.values[page] + channel * kPageTokens, kPageTokens / kQuad,
                   values_ + channel * kBlockKeys + page * kPageTokens * kPanelWidth);
      }
    }
  }

  const TileShapes shapes_;
  Query* const queries_;
  const int64_t count_, key_dim_, value_dim_;
  Bf16 *const values_, *const keys_;
};

}  // namespace
}  // namespace mbuild
