// Paged window attention: one pass rotates keys and writes the cache, a second attends.
#pragma once

#include "ops/softmax.h"

namespace mbuild {
namespace {

// The tokens of one step, and where one layer group keeps their keys and values.
struct PagedBatch {
  int sequences;
  const int32_t* sequence_offsets;  // [sequences + 1], into the tokens
  const int32_t* positions;         // [tokens], consecutive within a sequence
  const int32_t* table_offsets;     // [sequences]: page i of s is page_table[table_offsets[s] + i]
  const int32_t* page_table;
};

struct AttentionLayer {
  int heads, kv_heads, head_dim;
  int window;  // It includes the current token. 0 is full attention.
  float query_scale_beta;
  int query_scale_length;
  std::byte* cache;  // this layer's part of page 0
  int64_t page_bytes;
};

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
        gqa_group_(layer.heads / layer.kv_heads),
        softmax_(dim_) {}

  void run() {
    Span* spans = static_cast<Span*>(pool_.shared_scratch(qkv_.rows * sizeof(Span)));
    const int64_t count = find_spans(spans);
    pool_.reserve_thread_scratch(kPageTokens * gqa_group_ * sizeof(Query));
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

  static MBUILD_INLINE Cache to_cache_type(float x) {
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

  int64_t find_spans(Span* spans) const {
    int64_t count = 0;
    for (int s = 0; s < batch_.sequences; ++s) {
      const int32_t end = batch_.sequence_offsets[s + 1];
      for (int32_t row = batch_.sequence_offsets[s]; row < end;) {
        const int32_t position = batch_.positions[row];
        const int32_t tokens = min_of(end - row, kPageTokens - position % kPageTokens);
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

  void rotate_head(int64_t row, int64_t head, float* out) const {
    rotate(qkv_.row(row) + head * dim_, rotary_.row(row), dim_, out);
  }

  MBUILD_INLINE void request_heads(const Span& span, Matrix rows, int64_t first,
                                   int64_t heads) const {
    for (int token = 0; token < span.tokens; ++token) {
      request_floats(rows.row(span.row + token) + first * dim_, heads * dim_);
    }
  }

  void write_cache(const Span& span, int64_t kv_head) const {
    request_heads(span, qkv_, layer_.heads + kv_head, 1);
    request_heads(span, qkv_, layer_.heads + layer_.kv_heads + kv_head, 1);
    Cache* page_keys = keys(span, span.position / kPageTokens, kv_head);
    Cache* page_values = page_keys + head_elements();
    // Unwritten values are multiplied by zero, which would not cancel a former owner's infinity.
    if (span.position % kPageTokens == 0)
      std::memset(page_values, 0, head_elements() * sizeof(Cache));
    for (int token = 0; token < span.tokens; ++token) {
      const int64_t row = span.row + token, slot = span.position % kPageTokens + token;
      float key[kMaxHeadDim];
      rotate_head(row, layer_.heads + kv_head, key);
      for (int64_t i = 0; i < dim_; i += 2) {
        page_keys[i * kPanelWidth + slot * 2] = to_cache_type(key[i]);
        page_keys[i * kPanelWidth + slot * 2 + 1] = to_cache_type(key[i + 1]);
      }
      const float* value = qkv_.row(row) + (layer_.heads + layer_.kv_heads + kv_head) * dim_;
      for (int64_t channel = 0; channel < dim_; channel += kPanelWidth) {
        Cache* to = page_values + channel * kPageTokens + slot / 2 * 2 * kPanelWidth + slot % 2;
        for (int i = 0; i < kPanelWidth; ++i) to[2 * i] = to_cache_type(value[channel + i]);
      }
    }
  }

  void start_query(int64_t row, int32_t position, int64_t head, Query& query) const {
    float scale = kGain / sqrtf(static_cast<float>(dim_));
    if (layer_.query_scale_beta != 0) {
      scale *= 1 + layer_.query_scale_beta * logf(1.0f + position / layer_.query_scale_length);
    }
    float rotated[kMaxHeadDim];
    rotate_head(row, head, rotated);
    const int32_t first_key = layer_.window ? max_of(0, position - layer_.window + 1) : 0;
    softmax_.start(rotated, scale, first_key, position, query);
  }

  void attend(const Span& span, int64_t kv_head, Query* queries) const {
    const int64_t count = span.tokens * gqa_group_;
    request_heads(span, qkv_, kv_head * gqa_group_, gqa_group_);
    for (int64_t q = 0; q < count; ++q) {
      start_query(span.row + q / gqa_group_, span.position + q / gqa_group_,
                  kv_head * gqa_group_ + q % gqa_group_, queries[q]);
    }
    request_heads(span, out_, kv_head * gqa_group_, gqa_group_);
    softmax_.attend(queries, count, queries[0].first_key / kPageTokens,
                    span.position / kPageTokens + 1,
                    [&](int64_t page) { return keys(span, page, kv_head); });
    for (int64_t q = 0; q < count; ++q) {
      float* to =
          out_.row(span.row + q / gqa_group_) + (kv_head * gqa_group_ + q % gqa_group_) * dim_;
      softmax_.finish(queries[q], kGain, dim_, to);
    }
  }

  ThreadPool& pool_;
  const Matrix qkv_, rotary_;
  const PagedBatch batch_;
  const AttentionLayer layer_;
  const Matrix out_;
  const int64_t dim_, gqa_group_;
  const Softmax<Cache, true> softmax_;
};

void paged_window_attention(ThreadPool& pool, const Operands& in) {
  const StepContext& step = in.step();
  const KvCache& cache = step.cache;
  const int group = in.attribute("group"), slot = in.attribute("slot");
  in.require(0 <= group && group < cache.groups && 0 <= slot && slot < cache.layers,
             "the layer is outside the KV cache");
  const AttentionLayer layer{.heads = int(in.attribute("heads")),
                             .kv_heads = int(in.attribute("kv_heads")),
                             .head_dim = cache.head_dim,
                             .window = int(in.attribute("window")),
                             .query_scale_beta = float(in.attribute("query_scale_beta")),
                             .query_scale_length = int(in.attribute("query_scale_length")),
                             .cache = cache.memory + slot * cache.layer_bytes,
                             .page_bytes = cache.layers * cache.layer_bytes};
  in.require(layer.kv_heads == cache.kv_heads && layer.window == cache.windows[group],
             "the layer does not match its KV cache group");
  in.require(layer.heads > 0 && layer.heads % layer.kv_heads == 0 &&
                 layer.head_dim % kPanelWidth == 0 && layer.head_dim <= kMaxHeadDim &&
                 layer.query_scale_length > 0,
             "the kernel does not support heads of this shape");

  const int64_t dim = layer.head_dim;
  const Matrix qkv = in.matrix(0, (layer.heads + 2 * layer.kv_heads) * dim, false);
  const Matrix rotary = in.matrix(1, dim), out = in.matrix(2, layer.heads * dim);
  if (qkv.rows == 0) return;
  const PagedBatch batch{step.sequences, step.sequence_offsets, step.positions,
                         step.table_offsets + group * step.sequences, step.page_table};
  if (cache.fp8) return Attention<Fp8>(pool, qkv, rotary, batch, layer, out).run();
  Attention<Bf16>(pool, qkv, rotary, batch, layer, out).run();
}

}  // namespace
}  // namespace mbuild
