// Prefetching that is spread evenly among arithmetic, so that neither waits for the other.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

// Prefetches several ranges side by side, over `requests` calls. One core of a Xeon reads a third
// faster from eight places at once than from one.
template <int Ranges, int Level>
class Prefetcher {
 public:
  template <class RangeAt>
  Prefetcher(const RangeAt& range_at, int64_t bytes, int64_t requests)
      : bytes_(bytes), requests_(requests) {
    for (int i = 0; i < Ranges; ++i) ranges_[i] = range_at(i);
  }

  MBUILD_INLINE void request() {
    for (due_ += bytes_; due_ > 0 && offset_ < bytes_; due_ -= requests_ * kCacheLine) {
      MBUILD_UNROLLED(int i = 0; i < Ranges; ++i) prefetch_bytes<Level>(ranges_[i], offset_, 1);
      offset_ += kCacheLine;
    }
  }

 private:
  const void* ranges_[Ranges];
  int64_t bytes_, requests_, due_ = 0, offset_ = 0;
};

// Returns an address that may lie past the allocation, and so serves only for prefetching.
MBUILD_INLINE const void* past(const void* base, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

}  // namespace
}  // namespace mbuild
