// Online softmax over pages of keys and values, a block at a time.
#pragma once

#if defined(MBUILD_AMX)
#include "ops/amx/attention_block.h"
#else
#include "ops/attention/block.h"
#endif

namespace mbuild {
namespace {

// Some queries that attend to the same pages. It keeps them in a thread's scratch memory.
template <class Cache>
class Softmax {
  using Block = BlockAttention<Cache>;

 public:
  struct Shape {
    int64_t key_dim, value_dim;
    bool latent;  // a page has keys alone, whose first channels are the values too

    size_t scratch_bytes(int64_t queries) const {
      return (queries + Block::kSpareQueries) * sizeof(Query) +
             Block::scratch_bytes(key_dim, value_dim) + kBlockKeys * value_dim * sizeof(Cache);
    }
  };

  Softmax(const Shape& shape, int64_t count, void* scratch)
      : shape_(shape), count_(count), queries_(static_cast<Query*>(scratch)) {}

  Query& operator[](int64_t index) const { return queries_[index]; }

  void set_query(int64_t index, const float* rotated, float scale, int32_t first_key,
                 int32_t last_key) const {
    Query& query = queries_[index];
    for (int64_t i = 0; i < shape_.key_dim; i += kLanes) {
      store_operands(query.operands + i, load(rotated + i) * (scale * kLog2E));
    }
    query.first_key = first_key;
    query.last_key = last_key;
  }

  // Starts each query's sums again, and attends over pages [first, end) in blocks that are aligned
  // to absolute positions. `keys_at` returns a page's keys, which its values follow.
  // `keys_after(i)` returns those of the ith page that the thread expects to read afterwards.
  template <class KeysAt, class KeysAfter>
  void attend(int64_t first, int64_t end, const KeysAt& keys_at,
              const KeysAfter& keys_after) const {
    for (int64_t q = 0; q < count_; ++q) {
      Query& query = queries_[q];
      for (int64_t i = 0; i < shape_.value_dim; i += kLanes) store(query.weighted + i, Floats{});
      query.total = Floats{};
      query.peak = kNoPeak;
    }
    Cache* transposed = reinterpret_cast<Cache*>(queries_ + count_ + Block::kSpareQueries);
    const Block attention(queries_, count_, shape_.key_dim, shape_.value_dim,
                          transposed + kBlockKeys * shape_.value_dim);
    // The nearest page stands in for one outside the range, whose keys are all masked.
    const auto nearest = [&](int64_t page) {
      return keys_at(max_of(first, min_of(page, end - 1)));
    };
    KeyBlock<Cache> block;
    block.page_bytes = kPageTokens * (shape_.latent ? 1 : 2) * shape_.key_dim * sizeof(Cache);
    for (int64_t page = first - first % Block::kPageMultiple; page < end; page += block.pages) {
      block.first_key = page * kPageTokens;
      block.pages =
          min_of(round_up(end, Block::kPageMultiple), round_up(page + 1, kBlockPages)) - page;
      for (int64_t i = 0; i < block.pages; ++i) {
        block.keys[i] = nearest(page + i);
        block.values[i] = block.keys[i] + kPageTokens * shape_.key_dim;
        if (shape_.latent) {
          block.values[i] =
              transpose(block.keys[i], transposed + i * kPageTokens * shape_.value_dim);
        }
      }
      for (int64_t i = 0, next = page + block.pages; i < kBlockPages; ++i) {
        block.next_keys[i] = next < end ? nearest(next + i) : keys_after(i);
      }
      attention.attend(block);
    }
  }

 private:
  // Turns a page's first channels from the keys' layout to the values'. Both keep two tokens of two
  // channels together, so this transposes 8 by 8 such squares, and each square within itself.
  const Cache* transpose(const Cache* keys, Cache* values) const {
    using Square = std::conditional_t<sizeof(Cache) == 1, uint32_t, uint64_t>;
    constexpr int kBits = sizeof(Square) * 2, kSide = kPanelWidth / 2;
    constexpr Square kSecond = ((Square{1} << kBits) - 1) << kBits;
    for (int64_t first = 0; first < kPageTokens * shape_.value_dim;
         first += kPageTokens * kPanelWidth) {
      Square from[kSide * kSide], to[kSide * kSide];
      std::memcpy(from, keys + first, sizeof from);
      for (Square& square : from) {
        const Square differing = (square ^ square >> kBits) & kSecond;
        square ^= differing | differing << kBits;
      }
      for (int i = 0; i < kSide; ++i) {
        MBUILD_UNROLLED(int j = 0; j < kSide; ++j) to[i * kSide + j] = from[j * kSide + i];
      }
      std::memcpy(values + first, to, sizeof to);
    }
    return values;
  }

  const Shape shape_;
  const int64_t count_;
  Query* const queries_;
};

MBUILD_INLINE void write_scaled(const float* weighted, float scale, int64_t channels, float* out) {
  for_each_vector(channels,
                  [&](int64_t i, int count) { store(out + i, load(weighted + i) * scale, count); });
}

}  // namespace
}  // namespace mbuild
