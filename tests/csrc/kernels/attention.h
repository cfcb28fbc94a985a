// Window, latent and image attention.
#pragma once

#include "gemm.h"

constexpr double kQueryScaleBeta = 0.3;
constexpr int kQueryScaleLength = 32;

inline double query_growth(int position) {
  return 1 + kQueryScaleBeta * std::log(1 + position / kQueryScaleLength);
}

inline Table rotary_table(int rows, int dim) {
  Table table = noise(rows, dim, 7, 3);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < dim / 2; ++i) {
      table[row][dim / 2 + i] = std::sin(table[row][i]);
      table[row][i] = std::cos(table[row][i]);
    }
  }
  return table;
}

// Returns as many columns of `x` as `rotary` has, from `first` on, rotated.
inline Table rotated(const Table& x, int first, const Table& rotary, bool interleaved = false) {
  Table out(x.rows, rotary.columns);
  const int half = rotary.columns / 2;
  for (int row = 0; row < x.rows; ++row) {
    for (int i = 0; i < half; ++i) {
      const float low = x[row][first + (interleaved ? 2 * i : i)];
      const float high = x[row][first + (interleaved ? 2 * i + 1 : half + i)];
      const float cos = rotary[row][i], sin = rotary[row][half + i];
      out[row][i] = low * cos - high * sin;
      out[row][half + i] = high * cos + low * sin;
    }
  }
  return out;
}

inline Table columns(const Table& x, int first, int count) {
  Table out(x.rows, count);
  for (int row = 0; row < x.rows; ++row)
    std::memcpy(out[row], x[row] + first, count * sizeof(float));
  return out;
}

inline Table beside(const Table& left, const Table& right) {
  Table out(left.rows, left.columns + right.columns);
  for (int row = 0; row < out.rows; ++row) {
    std::memcpy(out[row], left[row], left.columns * sizeof(float));
    std::memcpy(out[row] + left.columns, right[row], right.columns * sizeof(float));
  }
  return out;
}

inline Table cached(Table x, bool fp8) {
  for (float& value : x.values) value = (fp8 ? kE4m3 : kBfloat16).round(value);
  return x;
}

// Compares one query's result with softmax attention to the keys from `first` to `last`.
inline void expect_attention(const Harness& test, const float* ours, const float* query,
                             double scale, const Table& keys, const Table& values, int first,
                             int last) {
  double sums[mbuild::kMaxHeadDim] = {}, total = 0;
  for (int key = first; key <= last; ++key) {
    const double weight = std::exp(Dot(query, keys[key], keys.columns).sum * scale);
    const float* value = values[key];
    total += weight;
    for (int i = 0; i < values.columns; ++i) sums[i] += weight * value[i];
  }
  // BF16 instructions round queries and softmax weights, and a key may round the other way.
  const double tolerance = test.rounds_to_bf16 ? 0.03 : 0.003;
  for (int i = 0; i < values.columns; ++i) test.expect_near(ours[i], sums[i] / total, tolerance);
}

// Sequences of some lengths, whose tokens follow one another in an op's inputs.
struct PagedBatch {
  std::vector<int> lengths;
  int kv_heads, head_dim, window;
  bool fp8, latent;

  int tokens() const {
    int total = 0;
    for (const int length : lengths) total += length;
    return total;
  }

  // Calls body(row, position). In a long sequence it skips most rows, to save the reference's time.
  template <class Body>
  void for_some_rows(const Body& body) const {
    int row = 0;
    for (const int length : lengths) {
      for (int position = 0; position < length; ++position, ++row) {
        if (position < 20 || position % 29 == 0 || position + 3 > length) body(row, position);
      }
    }
  }

  // Runs steps in which each sequence has the next of `chunks` tokens, in an empty cache.
  Table run(Harness& test, const Call& call, const std::vector<Table>& inputs, int width,
            int threads, const std::vector<int>& chunks) const {
    const int sequences = lengths.size();
    std::vector<int32_t> table_offsets, page_table, done(sequences);
    for (const int length : lengths) {
      table_offsets.push_back(page_table.size());
      page_table.resize(page_table.size() + (length + 15) / 16);
    }
    for (size_t i = 0; i < page_table.size(); ++i) page_table[i] = page_table.size() - 1 - i;
    const int layer_bytes = (latent ? 1 : 2) * kv_heads * 16 * head_dim * (fp8 ? 1 : 2);
    Tensor memory(page_table.size() * layer_bytes, 0xff);  // a page's former owner left NaNs
    mbuild::StepContext step{
        0,
        {(std::byte*)memory.data(), 1, 1, kv_heads, head_dim, fp8, latent, &window, layer_bytes}};

    Table out(tokens(), width);
    for (size_t turn = 0;; ++turn) {
      std::vector<int32_t> rows, positions, offsets{0}, tables;
      for (int s = 0, first = 0; s < sequences; first += lengths[s++]) {
        if (done[s] == lengths[s]) continue;
        for (int i = 0; i < chunks[(turn + s) % chunks.size()] && done[s] < lengths[s]; ++i) {
          rows.push_back(first + done[s]);
          positions.push_back(done[s]++);
        }
        offsets.push_back(rows.size());
        tables.push_back(table_offsets[s]);
      }
      if (rows.empty()) return out;
      step.sequences = tables.size();
      step.positions = positions.data();
      step.sequence_offsets = offsets.data();
      step.table_offsets = tables.data();
      step.page_table = page_table.data();

      std::vector<Table> in;
      for (const Table& input : inputs) {
        Table& own = in.emplace_back(rows.size(), input.columns);
        for (int i = 0; i < own.rows; ++i)
          std::memcpy(own[i], input[rows[i]], own.columns * sizeof(float));
      }
      Table result(rows.size(), width);
      if (latent) {
        test.run(call, {&in[0], &in[1], &in[2], &result}, threads, &step);
      } else {
        test.run(call, {&in[0], &in[1], &result}, threads, &step);
      }
      for (int i = 0; i < result.rows; ++i)
        std::memcpy(out[rows[i]], result[i], width * sizeof(float));
    }
  }

  // Runs the batch in one step, and again in ragged steps on more threads.
  Table run_both_ways(Harness& test, Call call, const std::vector<Table>& inputs, int width) const {
    call.attributes.push_back({"group", 0});
    call.attributes.push_back({"slot", 0});
    call.attributes.push_back({"query_scale_beta", kQueryScaleBeta});
    call.attributes.push_back({"query_scale_length", kQueryScaleLength});
    const Table whole = run(test, call, inputs, width, 1, {tokens()});
    test.expect(whole.same_bits(run(test, call, inputs, width, 3, {1, 2, 251, 5})),
                "a token's bits depend on its step or on the threads");
    return whole;
  }
};

inline void test_window_attention(Harness& test, const PagedBatch& batch, int group) {
  const int dim = batch.head_dim, heads = batch.kv_heads * group;
  const Table qkv = noise(batch.tokens(), (heads + 2 * batch.kv_heads) * dim, 8);
  const Table rotary = rotary_table(batch.tokens(), dim);
  const Call call{"PagedWindowAttention",
                  {},
                  {{"heads", double(heads)},
                   {"kv_heads", double(batch.kv_heads)},
                   {"window", double(batch.window)}}};
  const Table out = batch.run_both_ways(test, call, {qkv, rotary}, heads * dim);

  for (int kv_head = 0; kv_head < batch.kv_heads; ++kv_head) {
    const Table keys = cached(rotated(qkv, (heads + kv_head) * dim, rotary), batch.fp8);
    const Table values =
        cached(columns(qkv, (heads + batch.kv_heads + kv_head) * dim, dim), batch.fp8);
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const Table queries = rotated(qkv, head * dim, rotary);
      batch.for_some_rows([&](int row, int position) {
        const int before = batch.window && position >= batch.window ? batch.window - 1 : position;
        expect_attention(test, out[row] + head * dim, queries[row],
                         query_growth(position) / std::sqrt(dim), keys, values, row - before, row);
      });
    }
  }
}

// The reference expands every key and value, where the kernel absorbs their weights.
inline void test_latent_attention(Harness& test, bool fp8, bool interleaved) {
  constexpr int kHeads = 3, kLatent = 32, kPlain = 10, kRotated = 6, kValue = 16;
  constexpr double kEpsilon = 0.1, kScale = 0.3;
  const PagedBatch batch{{1, 19, 37}, 1, 48, 0, fp8, true};
  const int tokens = batch.tokens();
  const Table q = noise(tokens, kHeads * (kPlain + kRotated), 9);
  const Table kv = noise(tokens, kLatent + kRotated, 10), norm = noise(1, kLatent, 11, 1);
  const Table rotary = rotary_table(tokens, kRotated);
  const Weight key_up(kBf16Format, kHeads * kLatent, kPlain);
  const Weight value_up(kBf16Format, kHeads * kValue, kLatent, 500);
  const Call call{"PagedLatentAttention",
                  {tensor_of(norm), key_up.tensors[0], value_up.tensors[0]},
                  {{"heads", kHeads},
                   {"interleaved", double(interleaved)},
                   {"epsilon", kEpsilon},
                   {"softmax_scale", kScale}}};
  const Table out = batch.run_both_ways(test, call, {q, kv, rotary}, kHeads * kValue);

  Table latents(tokens, kLatent);
  for (int row = 0; row < tokens; ++row) {
    const double rms = std::sqrt(Dot(kv[row], kv[row], kLatent).sum / kLatent + kEpsilon);
    for (int i = 0; i < kLatent; ++i) latents[row][i] = kv[row][i] / rms * norm[0][i];
  }
  latents = cached(latents, fp8);
  const Table rotary_keys = cached(rotated(kv, kLatent, rotary, interleaved), fp8);
  for (int head = 0; head < kHeads; ++head) {
    Table plain_keys(tokens, kPlain), values(tokens, kValue);
    for (int row = 0; row < tokens; ++row) {
      for (int i = 0; i < kPlain; ++i) {
        double sum = 0;
        for (int j = 0; j < kLatent; ++j)
          sum += latents[row][j] * key_up.values[head * kLatent + j][i];
        plain_keys[row][i] = sum;
      }
      for (int i = 0; i < kValue; ++i) {
        values[row][i] = Dot(latents[row], value_up.values[head * kValue + i], kLatent).sum;
      }
    }
    const int first = head * (kPlain + kRotated);
    const Table keys = beside(plain_keys, rotary_keys);
    const Table queries =
        beside(columns(q, first, kPlain), rotated(q, first + kPlain, rotary, interleaved));
    batch.for_some_rows([&](int row, int position) {
      expect_attention(test, out[row] + head * kValue, queries[row],
                       kScale * query_growth(position), keys, values, row - position, row);
    });
  }
}

inline void test_image_attention(Harness& test) {
  constexpr int kPatches = 141, kHeads = 2, kDim = 20;
  const Table qkv = noise(kPatches, 3 * kHeads * kDim, 12), rotary = rotary_table(kPatches, kDim);
  Table whole(kPatches, kHeads * kDim), parts = whole;
  const auto attend = [&](double first, double rows, Table& out, int threads) {
    test.run({"ImageAttention",
              {},
              {{"heads", kHeads}, {"head", 1}, {"first_row", first}, {"rows", rows}}},
             {&qkv, &rotary, &out}, threads);
  };
  attend(0, kPatches, whole, 1);
  attend(0, 50, parts, 3);
  attend(50, kPatches - 50, parts, 2);
  test.expect(whole.same_bits(parts), "a patch's bits depend on its slice or on the threads");

  const Table queries = rotated(qkv, kDim, rotary), keys = rotated(qkv, 3 * kDim, rotary);
  const Table values = columns(qkv, 5 * kDim, kDim);
  for (int row = 0; row < kPatches; row += 5) {
    test.expect(std::isnan(whole[row][kDim - 1]), "another head's result was overwritten");
    expect_attention(test, whole[row] + kDim, queries[row], 1 / std::sqrt(kDim), keys, values, 0,
                     kPatches - 1);
  }
}

inline void test_attention(Harness& test) {
  for (const bool fp8 : {false, true}) {
    test_window_attention(test, {{1, 16, 39}, 2, 80, 21, fp8, false}, 3);
    test_window_attention(test, {{17, 140}, 1, 16, 0, fp8, false}, 1);
    test_latent_attention(test, fp8, !fp8);
  }
  // Past 512 keys, a lone token's keys are split among the threads.
  test_window_attention(test, {{530}, 1, 16, 150, false, false}, 1);
  test_image_attention(test);
}
