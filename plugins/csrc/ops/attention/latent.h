// Paged latent attention. The cache holds each token's normalized latent and its rotary key.
//
// The key's up-projection is absorbed into the queries, and the value's is applied to the weighted
// latents. Prefill does the same as decode, which keeps the engine batch-invariant.
#pragma once

#include "ops/arrays.h"
#include "ops/attention/paged.h"
#include "ops/gemm/tasks.h"
#include "ops/rowwise.h"

namespace mbuild {
namespace {

class LatentAttention {
 public:
  LatentAttention(ThreadPool& pool, const Operands& in, Multiply multiply_bf16)
      : pool_(pool),
        in_(in),
        multiply_(multiply_bf16),
        pages_(in),
        q_(in.matrix(0, in.width(0), false)),
        kv_(in.matrix(1, in.width(1))),
        rotary_(in.matrix(2, in.width(2))),
        out_(in.matrix(3, in.width(3))),
        heads_(max_of(1, in.attribute("heads"))),
        latent_(kv_.columns - rotary_.columns),
        key_dim_(pages_.cache().head_dim),
        interleaved_(in.attribute("interleaved")) {
    in.require(pages_.cache().latent && pages_.cache().kv_heads == 1 &&
                   key_dim_ == round_up(kv_.columns, kPanelWidth),
               "the layer does not match its KV cache group");
    in.require(latent_ > 0 && latent_ % kPanelWidth == 0 && key_dim_ <= kMaxKeyDim &&
                   rotary_.columns % 2 == 0 && q_.columns % heads_ == 0 &&
                   q_.columns / heads_ > rotary_.columns &&
                   out_.columns % (heads_ * kPanelWidth) == 0 &&
                   in.attribute("query_scale_length") > 0,
               "the kernel does not support heads of this shape");
  }

  void run() {
    const int64_t tokens = q_.rows, query_dim = q_.columns / heads_;
    const int64_t plain = query_dim - rotary_.columns, value_dim = out_.columns / heads_;
    Span* span_memory;
    float* absorbed;  // [heads][tokens][key_dim]: the queries, and later the weighted latents
    allocate(pool_, [&](Arrays& arrays) {
      span_memory = arrays.add<Span>(tokens);
      segments_ = arrays.add<Segment>(heads_);
      order_ = arrays.add<int32_t>(heads_ * tokens);
      absorbed = arrays.add<float>(heads_ * tokens * key_dim_);
    });
    for (int64_t i = 0; i < heads_ * tokens; ++i) order_[i] = i % tokens * heads_ + i / tokens;

    project_heads(1, {q_.data, query_dim, order_}, plain, {absorbed, key_dim_}, latent_);
    const HeadRows rows{absorbed, key_dim_, tokens * key_dim_};
    for_each_row(pool_, q_, [&](int64_t token) {
      for (int64_t head = 0; head < heads_; ++head) {
        add_rotary_part(q_.row(token) + head * query_dim + plain, token, rows.at(token, head));
      }
    });
    attend(span_memory, rows);
    project_heads(2, {absorbed, key_dim_}, latent_, {out_.data, value_dim, order_}, value_dim);
  }

 private:
  // Multiplies each head's rows by that head's part of a weight.
  void project_heads(size_t weight, Rows x, int64_t inputs, Rows out, int64_t outputs) const {
    for (int64_t head = 0; head < heads_; ++head) {
      segments_[head] = {head * q_.rows, q_.rows, head * outputs};
    }
    multiply_(pool_, in_.weights_from(weight),
              {.inputs = inputs,
               .outputs = outputs,
               .weight_outputs = heads_ * outputs,
               .gated = false,
               .x = x,
               .out = out,
               .segments = {segments_, q_.rows ? size_t(heads_) : 0}});
  }

  // Fills a key or a query after its latent channels. Both get the same order of channels.
  void add_rotary_part(const float* from, int64_t token, float* to) const {
    const int64_t dim = rotary_.columns;
    float halves[kMaxKeyDim];
    for (int64_t i = 0; interleaved_ && i < dim / 2; ++i) {
      halves[i] = from[2 * i];
      halves[dim / 2 + i] = from[2 * i + 1];
    }
    rotate(interleaved_ ? halves : from, rotary_.row(token), dim, to + latent_);
    for (int64_t i = latent_ + dim; i < key_dim_; ++i) to[i] = 0;
  }

  void attend(Span* span_memory, const HeadRows& rows) const {
    const float* norm = in_.floats(0, latent_);
    const float epsilon = in_.attribute("epsilon");
    const AttentionProblem problem{.heads = heads_,
                                   .value_dim = latent_,
                                   .queries = rows,
                                   .out = rows,
                                   .rotary = {},
                                   .scale = float(in_.attribute("softmax_scale")),
                                   .query_scale_beta = float(in_.attribute("query_scale_beta")),
                                   .query_scale_length = int(in_.attribute("query_scale_length"))};
    if (q_.rows == 0) return;
    const List<Span> spans = pages_.find_spans(span_memory);
    with_cache_type(pages_, [&]<class Cache>(Cache) {
      pool_.parallel_for(spans.size, [&](int64_t task, int) {
        const Span& span = spans.items[task];
        Cache* page = pages_.keys<Cache>(span, span.position / kPageTokens, 0);
        const int64_t first_slot = span.position % kPageTokens;
        // Unwritten latents are multiplied by zero, which would not cancel an infinity.
        if (first_slot == 0) std::memset(page, 0, kPageTokens * key_dim_ * sizeof(Cache));
        for (int token = 0; token < span.tokens; ++token) {
          const float* kv = kv_.row(span.row + token);
          float key[kMaxKeyDim];
          normalize(kv, latent_, norm, epsilon, key);
          add_rotary_part(kv + latent_, span.row + token, key);
          write_key(key, key_dim_, first_slot + token, page);
        }
      });
      PagedAttention<Cache>(pages_, problem).run(pool_, spans);
    });
  }

  ThreadPool& pool_;
  const Operands& in_;
  const Multiply multiply_;
  const LayerPages pages_;
  const Matrix q_, kv_, rotary_, out_;
  const int64_t heads_, latent_, key_dim_;
  const bool interleaved_;
  Segment* segments_ = nullptr;
  int32_t* order_ = nullptr;  // each [head][token]'s place among the [token][head]
};

template <Multiply kMultiplyBf16>
void paged_latent_attention(ThreadPool& pool, const Operands& in) {
  LatentAttention(pool, in, kMultiplyBf16).run();
}

}  // namespace
}  // namespace mbuild
