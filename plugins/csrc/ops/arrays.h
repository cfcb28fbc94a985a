// Several arrays in an op's scratch memory.
#pragma once

#include "ops/vector.h"

namespace mbuild {
namespace {

struct Arrays {
  template <class Item>
  Item* add(int64_t count) {
    const uintptr_t first = end;
    end += round_up(count * sizeof(Item), kCacheLine);
    return reinterpret_cast<Item*>(first);
  }

  uintptr_t end = 0;
};

// Calls `lay_out` twice: first to learn the size of its arrays, and then to place them.
template <class LayOut>
void allocate(ThreadPool& pool, const LayOut& lay_out) {
  Arrays arrays;
  lay_out(arrays);
  arrays.end = reinterpret_cast<uintptr_t>(pool.op_scratch(arrays.end));
  lay_out(arrays);
}

}  // namespace
}  // namespace mbuild
