// AMX's instructions. They are assembly because GCC 12's intrinsics do not say that they touch
// memory. The tests have an emulation of this file.
#pragma once

#include <cstdint>

namespace mbuild {
namespace {

#define MBUILD_TILE_INSTRUCTION inline __attribute__((always_inline)) void

MBUILD_TILE_INSTRUCTION tile_configure(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}

MBUILD_TILE_INSTRUCTION tile_release() { asm volatile("tilerelease"); }

template <int Tile>
MBUILD_TILE_INSTRUCTION tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

// Strides are in bytes. A `Streamed` load is not kept in L1.
template <int Tile, bool Streamed = false>
MBUILD_TILE_INSTRUCTION tile_load(const void* from, int64_t stride) {
  if constexpr (Streamed) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
  }
}

template <int Tile>
MBUILD_TILE_INSTRUCTION tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int X, int Weights>
MBUILD_TILE_INSTRUCTION tile_dot_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(X), "i"(Weights));
}

template <int Sums, int X, int Weights>
MBUILD_TILE_INSTRUCTION tile_dot_int8() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(X), "i"(Weights));
}

}  // namespace
}  // namespace mbuild
