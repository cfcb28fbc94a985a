// Paged window attention: one pass rotates keys and writes the cache, a second attends.
#pragma once

#include "ops/attention/paged.h"

namespace mbuild {
namespace {

// `keys` and `values` are the step's, before RoPE.
template <class Cache>
void write_head(const LayerPages& pages, const Span& span, int64_t kv_head, const HeadRows& keys,
                const HeadRows& values, Matrix rotary) {
  const int64_t dim = rotary.columns, first_slot = span.position % kPageTokens;
  for (int64_t row = span.row; row < span.row + span.tokens; ++row) {
    request_floats(keys.at(row, kv_head), dim);
    request_floats(values.at(row, kv_head), dim);
  }
  Cache* page_keys = pages.keys<Cache>(span, span.position / kPageTokens, kv_head);
  Cache* page_values = page_keys + kPageTokens * dim;
  // Unwritten values are multiplied by zero, which would not cancel a former owner's infinity.
  if (first_slot == 0) std::memset(page_values, 0, kPageTokens * dim * sizeof(Cache));
  for (int token = 0; token < span.tokens; ++token) {
    float key[kMaxHeadDim];
    rotate(keys.at(span.row + token, kv_head), rotary.row(span.row + token), dim, key);
    write_key(key, dim, first_slot + token, page_keys);
    write_value(values.at(span.row + token, kv_head), dim, first_slot + token, page_values);
  }
}

void paged_window_attention(ThreadPool& pool, const Operands& in) {
  const LayerPages pages(in);
  const int64_t heads = in.attribute("heads"), kv_heads = in.attribute("kv_heads");
  const int64_t dim = pages.cache().head_dim;
  const int scale_length = in.attribute("query_scale_length");
  in.require(kv_heads == pages.cache().kv_heads && in.attribute("window") == pages.window() &&
                 !pages.cache().latent,
             "the layer does not match its KV cache group");
  in.require(heads > 0 && heads % kv_heads == 0 && dim % kPanelWidth == 0 && dim <= kMaxHeadDim &&
                 scale_length > 0,
             "the kernel does not support heads of this shape");
  const Matrix qkv = in.matrix(0, (heads + 2 * kv_heads) * dim, false);
  const Matrix rotary = in.matrix(1, dim), out = in.matrix(2, heads * dim);
  const auto from_head = [&](int64_t head) {
    return HeadRows{qkv.data + head * dim, qkv.columns, dim};
  };
  const AttentionProblem problem{.heads = heads,
                                 .value_dim = dim,
                                 .queries = {qkv.data, qkv.columns, dim},
                                 .out = {out.data, out.columns, dim},
                                 .rotary = rotary,
                                 .scale = 1 / sqrtf(static_cast<float>(dim)),
                                 .query_scale_beta = float(in.attribute("query_scale_beta")),
                                 .query_scale_length = scale_length};
  if (qkv.rows == 0) return;

  const List<Span> spans =
      pages.find_spans(static_cast<Span*>(pool.op_scratch(qkv.rows * sizeof(Span))));
  with_cache_type(pages, [&]<class Cache>(Cache) {
    pool.parallel_for(spans.size * kv_heads, [&](int64_t task, int) {
      write_head<Cache>(pages, spans.items[task % spans.size], task / spans.size, from_head(heads),
                        from_head(heads + kv_heads), rotary);
    });
    PagedAttention<Cache>(pages, problem).run(pool, spans);
  });
}

}  // namespace
}  // namespace mbuild
