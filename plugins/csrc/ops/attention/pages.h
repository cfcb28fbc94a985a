// Where one layer keeps the keys and values of a step's tokens, and how they are written.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

// The rows of one sequence that fall in one page.
struct Span {
  int32_t row, tokens, position, table_offset;
};

class LayerPages {
 public:
  explicit LayerPages(const Operands& in) : step_(in.step()), group_(in.attribute("group")) {
    const int slot = in.attribute("slot");
    in.require(0 <= group_ && group_ < cache().groups && 0 <= slot && slot < cache().layers,
               "the layer is outside the KV cache");
    memory_ = cache().memory + slot * cache().layer_bytes;
  }

  const KvCache& cache() const { return step_.cache; }
  // The window includes the current token. 0 is full attention.
  int32_t window() const { return cache().windows[group_]; }

  // `spans` has room for one for each token.
  List<Span> find_spans(Span* spans) const {
    size_t count = 0;
    for (int s = 0; s < step_.sequences; ++s) {
      const int32_t end = step_.sequence_offsets[s + 1];
      for (int32_t row = step_.sequence_offsets[s]; row < end;) {
        const int32_t position = step_.positions[row];
        const int32_t tokens = min_of(end - row, kPageTokens - position % kPageTokens);
        spans[count++] = {row, tokens, position, step_.table_offsets[group_ * step_.sequences + s]};
        row += tokens;
      }
    }
    return {spans, count};
  }

  // Returns a head's keys in one page of the span's sequence. Its values follow them.
  template <class Cache>
  Cache* keys(const Span& span, int64_t page, int64_t kv_head) const {
    const int64_t number = step_.page_table[span.table_offset + page];
    return reinterpret_cast<Cache*>(memory_ + number * cache().layers * cache().layer_bytes) +
           kv_head * 2 * kPageTokens * cache().head_dim;
  }

 private:
  const StepContext& step_;
  const int group_;
  std::byte* memory_;  // this layer's part of page 0
};

// Two neighbouring elements of a panel.
template <class Cache>
using Pair = std::conditional_t<sizeof(Cache) == 1, uint16_t, uint32_t>;

template <class Cache>
MBUILD_INLINE Pair<Cache> cached_bits(float x) {
  if constexpr (std::is_same_v<Cache, Fp8>) return static_cast<uint8_t>(to_fp8(x));
  return static_cast<uint16_t>(to_bf16(x));
}

template <class Cache>
void write_key(const float* key, int64_t dim, int64_t slot, Cache* page) {
  Cache rounded[kMaxKeyDim];
  for (int64_t i = 0; i < dim; ++i) rounded[i] = static_cast<Cache>(cached_bits<Cache>(key[i]));
  for (int64_t i = 0; i < dim; i += 2) {
    std::memcpy(page + i * kPanelWidth + slot * 2, rounded + i, sizeof(Pair<Cache>));
  }
}

template <class Cache>
void write_value(const float* value, int64_t dim, int64_t slot, Cache* page) {
  constexpr int kBits = sizeof(Cache) * 8;
  const int shift = slot % 2 * kBits;
  const Pair<Cache> kept = ((1u << kBits) - 1) << (kBits - shift);
  for (int64_t channel = 0; channel < dim; channel += kPanelWidth) {
    Cache* to = page + channel * kPageTokens + slot / 2 * 2 * kPanelWidth;
    Pair<Cache> pairs[kPanelWidth];
    std::memcpy(pairs, to, sizeof pairs);
#pragma GCC unroll 1  // or GCC 12 does not vectorize it
    for (int i = 0; i < kPanelWidth; ++i) {
      pairs[i] = (pairs[i] & kept) | cached_bits<Cache>(value[channel + i]) << shift;
    }
    std::memcpy(to, pairs, sizeof pairs);
  }
}

}  // namespace
}  // namespace mbuild
