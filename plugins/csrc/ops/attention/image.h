// Attention among the patches of one image, for one head and a range of its rows at a time.
//
// The head's keys and values are first written as pages, in the multiplier's own type. Scores exist
// only for one tile, so memory is linear in the patches.
#pragma once

#include "ops/attention/softmax.h"

namespace mbuild {
namespace {

// A task has enough queries to reuse a block of keys from L2, unless threads would then be idle.
constexpr int kMostTaskQueries = 192, kFewestTaskQueries = 12;

MBUILD_INLINE void to_operands(const float* from, int64_t count, Operand* to) {
  for (int64_t i = 0; i < count; i += kLanes) store_operands(to + i, load(from + i));
}

constexpr int64_t panel_index(int64_t input, int64_t output) {
  return (input / kSliceDepth * kPanelWidth + output) * kSliceDepth + input % kSliceDepth;
}

// The part of an image that one call computes: one head, for a range of the patches.
struct ImagePart {
  int64_t head, first_row, rows;
};

void attend_to_image(ThreadPool& pool, Matrix qkv, Matrix rotary, const ImagePart& part,
                     Matrix out) {
  const int64_t dim = rotary.columns, padded = round_up(dim, kPanelWidth);
  const int64_t pages = ceil_div(qkv.rows, kPageTokens), half_page = kPageTokens * padded;
  const auto head_of = [&](int64_t row, int which) {
    return qkv.row(row) + which * out.columns + part.head * dim;
  };

  auto* cache = static_cast<Operand*>(pool.shared_scratch(pages * 2 * half_page * sizeof(Operand)));
  pool.parallel_for(pages, [&](int64_t page, int) {
    Operand *keys = cache + page * 2 * half_page, *values = keys + half_page;
    // A head's rows lie too far apart for the hardware's prefetcher.
    for (int64_t row = page * kPageTokens; row < min_of(qkv.rows, (page + 1) * kPageTokens);
         ++row) {
      for (int which : {1, 2}) request_floats(head_of(row, which), dim);
    }
    for (int64_t slot = 0; slot < kPageTokens; ++slot) {
      float wide[2][kMaxHeadDim];
      Operand operands[2][kMaxHeadDim];
      for (float* channels : wide) std::memset(channels, 0, padded * sizeof(float));
      if (const int64_t row = page * kPageTokens + slot; row < qkv.rows) {
        rotate(head_of(row, 1), rotary.row(row), dim, wide[0]);
        std::memcpy(wide[1], head_of(row, 2), dim * sizeof(float));
      }
      for (int i = 0; i < 2; ++i) to_operands(wide[i], padded, operands[i]);
      for (int64_t i = 0; i < padded; i += kSliceDepth) {
        std::memcpy(keys + panel_index(i, slot), operands[0] + i, kSliceDepth * sizeof(Operand));
      }
      for (int64_t first = 0; first < padded; first += kPanelWidth) {
        Operand* to = values + first * kPageTokens + panel_index(slot, 0);
        MBUILD_UNROLLED(int i = 0; i < kPanelWidth; ++i)
        to[i * kSliceDepth] = operands[1][first + i];
      }
    }
  });

  const Softmax<Operand>::Shape shape{padded, padded, false};
  // Every thread gets as many tasks as the others.
  const int64_t tasks = min_of(round_up(ceil_div(part.rows, kMostTaskQueries), pool.size()),
                               ceil_div(part.rows, kFewestTaskQueries));
  pool.reserve_thread_scratch(shape.scratch_bytes(ceil_div(part.rows, tasks)));
  pool.parallel_for(tasks, [&](int64_t task, int thread) {
    const int64_t first = part.first_row + part.rows * task / tasks;
    const int64_t count = part.first_row + part.rows * (task + 1) / tasks - first;
    const Softmax<Operand> softmax(shape, count, pool.thread_scratch(thread));
    float rotated[kMaxHeadDim] = {};
    for (int64_t q = 0; q < count; ++q) {
      rotate(head_of(first + q, 0), rotary.row(first + q), dim, rotated);
      softmax.set_query(q, rotated, 1 / sqrtf(static_cast<float>(dim)), 0, qkv.rows - 1);
    }
    const auto keys_at = [&](int64_t page) {
      return cache + min_of(page, pages - 1) * 2 * half_page;
    };
    softmax.attend(0, pages, keys_at, keys_at);
    for (int64_t q = 0; q < count; ++q) {
      write_scaled(softmax[q].weighted, 1 / sum_lanes(softmax[q].total), dim,
                   out.row(first + q) + part.head * dim);
    }
  });
}

void image_attention(ThreadPool& pool, const Operands& in) {
  const int64_t heads = in.attribute("heads"), dim = in.width(1);
  const Matrix qkv = in.matrix(0, 3 * heads * dim);
  const ImagePart part{.head = int64_t(in.attribute("head")),
                       .first_row = int64_t(in.attribute("first_row")),
                       .rows = int64_t(in.attribute("rows"))};
  in.require(dim % 2 == 0 && dim <= kMaxHeadDim, "the kernel does not support heads of this size");
  in.require(0 <= part.head && part.head < heads && 0 <= part.first_row && 0 < part.rows &&
                 part.first_row + part.rows <= qkv.rows,
             "the head or the rows are outside the image");
  attend_to_image(pool, qkv, in.matrix(1, dim), part, in.matrix(2, heads * dim));
}

}  // namespace
}  // namespace mbuild
