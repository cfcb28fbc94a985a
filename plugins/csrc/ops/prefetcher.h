// Prefetching that is spread evenly among arithmetic, so that neither waits for the other.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

// Prefetches several ranges side by side, over `requests` calls. One core of a Xeon reads a third
// faster from eight places at once than from one.
template <int Ranges>
class Prefetcher {
 public:
  template <class RangeAt>
  Prefetcher(const RangeAt& range_at, int64_t bytes, int64_t requests)
      : bytes_(bytes), requests_(requests) {
    for (int i = 0; i < Ranges; ++i) ranges_[i] = range_at(i);
  }

  MBUILD_INLINE void request() {
    for (due_ += bytes_; due_ > 0 && offset_ < bytes_; due_ -= requests_ * kCacheLine) {
      MBUILD_UNROLLED(int i = 0; i < Ranges; ++i) prefetch_bytes<kL2>(ranges_[i], offset_, 1);
      offset_ += kCacheLine;
    }
  }

 private:
  const void* ranges_[Ranges];
  int64_t bytes_, requests_, due_ = 0, offset_ = 0;
};

// Prefetches some pages into L2 side by side, a piece of one page at each request.
template <class Element, int Bytes>
class PagePrefetcher {
 public:
  PagePrefetcher(const Element* const* pages, int count) : pages_(pages), count_(count) {}

  MBUILD_INLINE void request() {
    prefetch_bytes<kL2>(pages_[page_], offset_, Bytes);
    if (++page_ == count_) page_ = 0, offset_ += Bytes;
  }

 private:
  const Element* const* pages_;
  int64_t count_, page_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace mbuild
