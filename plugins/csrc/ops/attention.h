// Paged window attention: one pass rotates keys and writes the cache, a second attends.
//
// In a page, a head's keys are one panel (16 tokens as outputs, head_dim inputs) and its values are
// head_dim / 16 panels (channels as outputs, 16 tokens as inputs). Softmax is online, over blocks
// aligned to absolute positions. A masked key adds exactly zero, so a row's bits do not depend on
// which rows share its tile.
#pragma once

#include "ops/tile.h"

namespace mbuild {
namespace {

constexpr int kBlockPages = 8;
constexpr int kBlockKeys = kBlockPages * kPageTokens;
constexpr int kQueryStride = kMaxHeadDim + kCacheLine / sizeof(Operand);

template <class Cache>
class Attention {
 public:
  Attention(ThreadPool& pool, Matrix qkv, Matrix rotary, const PagedBatch& batch,
            const AttentionLayer& layer, Matrix out)
      : pool_(pool),
        qkv_(qkv),
        rotary_(rotary),
        batch_(batch),
        layer_(layer),
        out_(out),
        dim_(layer.head_dim),
        group_(layer.heads / layer.kv_heads) {}

  void run() {
    Span* spans = static_cast<Span*>(pool_.shared_scratch(qkv_.rows * sizeof(Span)));
    const int64_t count = find_spans(spans);
    pool_.reserve_thread_scratch(kPageTokens * group_ * sizeof(Query));
    // Head-major, which gives every thread both early (cheap) and late (costly) spans.
    pool_.parallel_for(count * layer_.kv_heads,
                       [&](int64_t task, int) { write_cache(spans[task % count], task / count); });
    pool_.parallel_for(count * layer_.kv_heads, [&](int64_t task, int thread) {
      attend(spans[task % count], task / count, static_cast<Query*>(pool_.thread_scratch(thread)));
    });
  }

 private:
  static constexpr bool kFp8 = std::is_same_v<Cache, Fp8>;
  static constexpr float kGain = kFp8 ? kFp8Gain : 1;

  static MBUILD_INLINE Cache narrow(float x) {
    if constexpr (kFp8) {
      return to_fp8(x);
    } else {
      return to_bf16(x);
    }
  }

  // The rows of one sequence that fall in one page.
  struct Span {
    int32_t row, tokens, position, table_offset;
  };

  // One head of one token, with its running softmax.
  struct alignas(kCacheLine) Query {
    Operand operands[kQueryStride];
    float weighted[kMaxHeadDim];
    Floats total;
    float peak;
    int32_t first_key, last_key;
  };
  static constexpr int kQueryOperands = sizeof(Query) / sizeof(Operand);
  static constexpr int kQueryFloats = sizeof(Query) / sizeof(float);

  int64_t find_spans(Span* spans) const {
    int64_t count = 0;
    for (int s = 0; s < batch_.sequences; ++s) {
      const int32_t end = batch_.sequence_offsets[s + 1];
      for (int32_t row = batch_.sequence_offsets[s]; row < end;) {
        const int32_t position = batch_.positions[row];
        const int32_t tokens = least(end - row, kPageTokens - position % kPageTokens);
        spans[count++] = {row, tokens, position, batch_.table_offsets[s]};
        row += tokens;
      }
    }
    return count;
  }

  int64_t head_elements() const { return kPageTokens * dim_; }

  // A head's keys in a page. Its values follow them.
  Cache* keys(const Span& span, int64_t page, int64_t kv_head) const {
    std::byte* layer =
        layer_.cache + batch_.page_table[span.table_offset + page] * layer_.page_bytes;
    return reinterpret_cast<Cache*>(layer) + kv_head * 2 * head_elements();
  }

  void rotate(int64_t row, int64_t head, float* out) const {
    const int64_t half = dim_ / 2;
    const float* x = qkv_.row(row) + head * dim_;
    for_each_vector(half, [&](int64_t i, int count) {
      const Floats cos = load(rotary_.row(row) + i, count);
      const Floats sin = load(rotary_.row(row) + half + i, count);
      const Floats low = load(x + i, count), high = load(x + half + i, count);
      store(out + i, low * cos - high * sin, count);
      store(out + half + i, high * cos + low * sin, count);
    });
  }

  void write_cache(const Span& span, int64_t kv_head) const {
    Cache* page_keys = keys(span, span.position / kPageTokens, kv_head);
    Cache* page_values = page_keys + head_elements();
    // Unwritten values are multiplied by zero, which would not cancel a former owner's infinity.
    if (span.position % kPageTokens == 0)
      std::memset(page_values, 0, head_elements() * sizeof(Cache));
    for (int token = 0; token < span.tokens; ++token) {
      const int64_t row = span.row + token, slot = span.position % kPageTokens + token;
      float key[kMaxHeadDim];
      rotate(row, layer_.heads + kv_head, key);
      for (int64_t i = 0; i < dim_; i += 2) {
        page_keys[i * kPanelWidth + slot * 2] = narrow(key[i]);
        page_keys[i * kPanelWidth + slot * 2 + 1] = narrow(key[i + 1]);
      }
      const float* value = qkv_.row(row) + (layer_.heads + layer_.kv_heads + kv_head) * dim_;
      for (int64_t channel = 0; channel < dim_; channel += kPanelWidth) {
        Cache* to = page_values + channel * kPageTokens + slot / 2 * 2 * kPanelWidth + slot % 2;
        for (int i = 0; i < kPanelWidth; ++i) to[2 * i] = narrow(value[channel + i]);
      }
    }
  }

  void start_query(int64_t row, int32_t position, int64_t head, Query& query) const {
    float scale = kGain / sqrtf(static_cast<float>(dim_));
    if (layer_.query_scale_beta != 0) {
      scale *= 1 + layer_.query_scale_beta * logf(1.0f + position / layer_.query_scale_length);
    }
    float rotated[kMaxHeadDim];
    rotate(row, head, rotated);
    for (int64_t i = 0; i < dim_; i += kLanes) {
      store_operands(query.operands + i, load(rotated + i) * scale);
      store(query.weighted + i, Floats{});
    }
    query.total = Floats{};
    query.peak = -3e38f;  // finite, so that a wholly masked block rescales by exp(0)
    query.first_key = layer_.window ? most(0, position - layer_.window + 1) : 0;
    query.last_key = position;
  }

  void attend(const Span& span, int64_t kv_head, Query* queries) const {
    const int64_t count = span.tokens * group_;
    for (int64_t q = 0; q < count; ++q) {
      start_query(span.row + q / group_, span.position + q / group_, kv_head * group_ + q % group_,
                  queries[q]);
    }
    const int64_t end_page = span.position / kPageTokens + 1;
    for (int64_t page = queries[0].first_key / kPageTokens; page < end_page;) {
      const int64_t pages = least(end_page, round_up(page + 1, kBlockPages)) - page;
      // The second half is the next block, to prefetch. Past the end, the last page stands in.
      const Cache* block[2 * kBlockPages];
      for (int64_t i = 0; i < 2 * pages; ++i) {
        block[i] = keys(span, least(page + i, end_page - 1), kv_head);
      }
      for (int64_t q = 0; q < count; q += kTileRows) {
        with_rows(least(kTileRows, count - q), [&]<int Rows>(Count<Rows>) {
          attend_block<Rows>(queries + q, block, pages, page * kPageTokens);
        });
      }
      page += pages;
    }
    for (int64_t q = 0; q < count; ++q) {
      float* to = out_.row(span.row + q / group_) + (kv_head * group_ + q % group_) * dim_;
      const float scale = kGain / sum_lanes(queries[q].total);
      for (int64_t i = 0; i < dim_; i += kLanes)
        store(to + i, load(queries[q].weighted + i) * scale);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void attend_block(Query* queries, const Cache* const* block,
                                              int64_t pages, int32_t first_key) const {
    constexpr int kWidest = tile_panels(Rows, kFp8);
    constexpr int64_t kPageQuads = kPageTokens / kQuad;
    alignas(kCacheLine) float scores[Rows * kBlockKeys];
    alignas(kCacheLine) Operand weights[Rows * kBlockKeys];
    const int64_t values = head_elements();

    // Pages are scattered, which defeats the hardware's prefetcher. So reading a page's keys
    // requests its values, and reading its values requests the keys of a page in the next block.
    for_each_tile<kWidest>(0, pages, [&]<int Width>(Count<Width>, int64_t page) {
      const Cache* panels[Width];
      MBUILD_UNROLLED(int i = 0; i < Width; ++i) panels[i] = block[page + i];
      Tile<Rows, Width> tile;
      tile.start(nullptr, 0, false);
      tile.template accumulate<kQueryOperands>(
          queries->operands, [&](int i) { return panels[i]; }, dim_ / kQuad,
          [&](int64_t quad) {
            MBUILD_UNROLLED(int i = 0; i < Width; ++i) request(panels[i] + values, quad);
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
              MBUILD_UNROLLED(int i = 0; i < Width; ++i) request(next, quad * Width + i);
            });
      }
      tile.finish(queries->weighted + panel * kPanelWidth, kQueryFloats);
    });
  }

  static MBUILD_INLINE void request(const Cache* panel, int64_t quad) {
    prefetch_quad<Cache, kL2>(panel, quad * kQuadElements * sizeof(Cache));
  }

  // Turns a block's scores into weights, and rescales what the query has summed so far.
  void update_softmax(Query& query, int32_t first_key, int64_t count, float* scores,
                      Operand* weights) const {
    for (int64_t i = 0; i < least(count, query.first_key - first_key); ++i) scores[i] = -INFINITY;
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

  ThreadPool& pool_;
  const Matrix qkv_, rotary_;
  const PagedBatch batch_;
  const AttentionLayer layer_;
  const Matrix out_;
  const int64_t dim_, group_;
};

void attention(ThreadPool& pool, Matrix qkv, Matrix rotary, const PagedBatch& batch,
               const AttentionLayer& layer, Matrix out) {
  if (layer.fp8) return Attention<Fp8>(pool, qkv, rotary, batch, layer, out).run();
  Attention<Bf16>(pool, qkv, rotary, batch, layer, out).run();
}

}  // namespace
}  // namespace mbuild
