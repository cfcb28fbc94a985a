// Attention of a step's queries to the KV cache, once the step's own keys are in it.
//
// Keys are cut into partitions at fixed positions. Each has a softmax of its own, and they are
// merged in order. So the bits are the same whether one task or many attend to a long sequence.
#pragma once

#include "ops/attention/pages.h"
#include "ops/attention/softmax.h"

namespace mbuild {
namespace {

// A vector for each token and head.
struct HeadRows {
  float* data;
  int64_t token_stride, head_stride;

  float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct AttentionProblem {
  int64_t heads, value_dim;
  HeadRows queries, out;
  Matrix rotary;  // It has no data if the queries are rotated already.
  float scale, query_scale_beta;
  int query_scale_length;
};

template <class Cache>
class PagedAttention {
 public:
  PagedAttention(const LayerPages& pages, const AttentionProblem& problem)
      : pages_(pages),
        problem_(problem),
        shape_{pages.cache().head_dim, problem.value_dim, pages.cache().latent},
        gqa_group_(problem.heads / pages.cache().kv_heads),
        merged_floats_(problem.value_dim + kPanelWidth) {}

  void run(ThreadPool& pool, List<Span> spans) const {
    int64_t count = 0, floats = 0, most_queries = 0;
    plan(spans, pool.size(), [&](const Task& task) {
      ++count;
      if (task.parts) floats += task.queries() * merged_floats_;
      most_queries = max_of(most_queries, task.queries());
    });
    auto* parts =
        static_cast<float*>(pool.shared_scratch(floats * sizeof(float) + count * sizeof(Task)));
    Task* tasks = reinterpret_cast<Task*>(parts + floats);
    count = 0;
    plan(spans, pool.size(), [&](Task task) {
      if (task.parts) parts = (task.merged = parts) + task.queries() * merged_floats_;
      tasks[count++] = task;
    });

    const size_t own_bytes = most_queries * merged_floats_ * sizeof(float);
    pool.reserve_thread_scratch(own_bytes + shape_.scratch_bytes(most_queries));
    pool.parallel_for(count, [&](int64_t i, int thread) {
      float* own = static_cast<float*>(pool.thread_scratch(thread));
      attend(tasks[i], tasks[min_of(i + 1, count - 1)], own, own + most_queries * merged_floats_);
    });
    if (floats == 0) return;
    pool.parallel_for(count, [&](int64_t i, int) {
      if (tasks[i].parts && tasks[i].first_page == first_page(tasks[i].span)) merge_parts(tasks[i]);
    });
  }

 private:
  static constexpr float kGain = std::is_same_v<Cache, Fp8> ? kFp8Gain : 1;
  static constexpr int kPartitionPages = 4 * kBlockPages;
  static constexpr int kMaxTaskQueries = 192;
  static constexpr int64_t kMaxPartBytes = 64 << 20;

  // Some heads of a span, and either all of its pages or one partition.
  struct Task {
    Span span;
    int32_t kv_head, first_head, heads, first_page, end_page;
    int32_t parts;  // how many tasks share the span's pages, or 0 if this one has them all
    float* merged;  // its result, if it is one of several parts

    int64_t queries() const { return span.tokens * heads; }
  };

  int32_t first_key(int32_t position) const {
    return pages_.window() ? max_of(0, position - pages_.window() + 1) : 0;
  }
  int32_t first_page(const Span& span) const { return first_key(span.position) / kPageTokens; }
  static int32_t end_page(const Span& span) { return span.position / kPageTokens + 1; }
  static int32_t partition_end(int32_t page, int32_t end) {
    return min_of(end, round_up(page + 1, kPartitionPages));
  }

  // Tasks are head-major, which gives every thread both early (cheap) and late (costly) spans.
  // One that would take more than a quarter of a thread's share is split into its partitions.
  template <class Add>
  void plan(List<Span> spans, int threads, const Add& add) const {
    const auto cost = [&](const Span& span) {
      return int64_t{span.tokens} * (end_page(span) - first_page(span));
    };
    int64_t total = 0, spare_bytes = threads > 1 ? kMaxPartBytes : 0;
    for (size_t s = 0; s < spans.size; ++s) total += cost(spans.items[s]) * problem_.heads;

    for (int32_t kv_head = 0; kv_head < pages_.cache().kv_heads; ++kv_head) {
      for (size_t s = 0; s < spans.size; ++s) {
        const Span& span = spans.items[s];
        const int32_t first = first_page(span), end = end_page(span);
        const int32_t parts = (end - 1) / kPartitionPages - first / kPartitionPages + 1;
        const int32_t step =
            ceil_div(gqa_group_, ceil_div(gqa_group_ * span.tokens, kMaxTaskQueries));
        for (int32_t head = 0; head < gqa_group_; head += step) {
          Task task{span,
                    kv_head,
                    int32_t(kv_head * gqa_group_ + head),
                    int32_t(min_of(step, gqa_group_ - head)),
                    first,
                    end,
                    0,
                    nullptr};
          const int64_t bytes = parts * task.queries() * merged_floats_ * sizeof(float);
          if (parts == 1 || cost(span) * task.heads * 4 * threads <= total || bytes > spare_bytes) {
            add(task);
            continue;
          }
          spare_bytes -= bytes;
          for (task.parts = parts; task.first_page < end; task.first_page = task.end_page) {
            task.end_page = partition_end(task.first_page, end);
            add(task);
          }
        }
      }
    }
  }

  // The last page of a task stands in for any past it.
  const Cache* keys(const Task& task, int64_t page) const {
    return pages_.keys<Cache>(task.span, min_of(page, task.end_page - 1), task.kv_head);
  }

  // `next` is the task that the thread is likely to take after this one.
  void attend(const Task& task, const Task& next, float* own, void* scratch) const {
    const Softmax<Cache> softmax(shape_, task.queries(), scratch);
    request(task, problem_.queries, shape_.key_dim);
    set_queries(task, softmax);
    request(task, problem_.out, shape_.value_dim);

    const bool alone =
        !task.parts && partition_end(task.first_page, task.end_page) == task.end_page;
    float* merged = task.parts ? task.merged : own;
    for (int32_t page = task.first_page, end; page < task.end_page; page = end) {
      end = partition_end(page, task.end_page);
      softmax.attend(
          page, end, [&](int64_t at) { return keys(task, at); },
          [&](int64_t i) {
            return end < task.end_page ? keys(task, end + i) : keys(next, next.first_page + i);
          });
      for (int64_t q = 0; q < task.queries(); ++q) {
        const Query& query = softmax[q];
        const Sums sums{query.weighted, query.peak, sum_lanes(query.total)};
        if (alone) {
          write(task, q, sums);
        } else {
          merge(sums, merged + q * merged_floats_, page == task.first_page);
        }
      }
    }
    for (int64_t q = 0; !alone && !task.parts && q < task.queries(); ++q) {
      write(task, q, stored(merged + q * merged_floats_));
    }
  }

  MBUILD_INLINE void request(const Task& task, const HeadRows& rows, int64_t dim) const {
    for (int token = 0; token < task.span.tokens; ++token) {
      for (int head = 0; head < task.heads; ++head) {
        request_floats(rows.at(task.span.row + token, task.first_head + head), dim);
      }
    }
  }

  void set_queries(const Task& task, const Softmax<Cache>& softmax) const {
    for (int token = 0; token < task.span.tokens; ++token) {
      const int32_t row = task.span.row + token, position = task.span.position + token;
      float scale = kGain * problem_.scale;
      if (problem_.query_scale_beta != 0) {
        scale *=
            1 + problem_.query_scale_beta * logf(1.0f + position / problem_.query_scale_length);
      }
      for (int head = 0; head < task.heads; ++head) {
        const float* query = problem_.queries.at(row, task.first_head + head);
        float rotated[kMaxKeyDim];
        if (problem_.rotary.data) rotate(query, problem_.rotary.row(row), shape_.key_dim, rotated);
        softmax.set_query(token * task.heads + head, problem_.rotary.data ? rotated : query, scale,
                          first_key(position), position);
      }
    }
  }

  // A query's result over some keys. It is stored as the weighted values, the peak and the total.
  struct Sums {
    const float* weighted;
    float peak, total;
  };

  Sums stored(const float* from) const {
    return {from, from[shape_.value_dim], from[shape_.value_dim + 1]};
  }

  void merge(const Sums& sums, float* into, bool first) const {
    float &peak = into[shape_.value_dim], &total = into[shape_.value_dim + 1];
    if (first) {
      for (int64_t i = 0; i < shape_.value_dim; i += kLanes)
        store(into + i, load(sums.weighted + i));
      peak = sums.peak;
      total = sums.total;
      return;
    }
    // One of the two factors is 1.
    const bool rises = sums.peak > peak;
    const Floats decay = power_of_two(splat(-fabsf(sums.peak - peak)));
    const float *lower = rises ? into : sums.weighted, *higher = rises ? sums.weighted : into;
    for (int64_t i = 0; i < shape_.value_dim; i += kLanes) {
      store(into + i, multiply_add(load(lower + i), decay, load(higher + i)));
    }
    total = rises ? total * decay[0] + sums.total : sums.total * decay[0] + total;
    peak = rises ? sums.peak : peak;
  }

  void merge_parts(const Task& first) const {
    for (int64_t q = 0; q < first.queries(); ++q) {
      float* into = first.merged + q * merged_floats_;
      for (int part = 1; part < first.parts; ++part) {
        merge(stored(into + part * first.queries() * merged_floats_), into, false);
      }
      write(first, q, stored(into));
    }
  }

  MBUILD_INLINE void write(const Task& task, int32_t query, const Sums& sums) const {
    write_scaled(
        sums.weighted, kGain / sums.total, shape_.value_dim,
        problem_.out.at(task.span.row + query / task.heads, task.first_head + query % task.heads));
  }

  const LayerPages& pages_;
  const AttentionProblem& problem_;
  const typename Softmax<Cache>::Shape shape_;
  const int64_t gqa_group_, merged_floats_;
};

// Calls body(Cache{}), with the type of the cache's elements.
template <class Body>
void with_cache_type(const LayerPages& pages, const Body& body) {
  pages.cache().fp8 ? body(Fp8{}) : body(Bf16{});
}

}  // namespace
}  // namespace mbuild
