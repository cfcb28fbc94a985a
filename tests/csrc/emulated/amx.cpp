// The AMX kernels, over emulated instructions.
#include "instructions.h"

namespace mbuild {
namespace {

template <int Tile>
void tile_zero() {
  mbuild::tile_zero(Tile);
}

template <int Tile, bool Streamed = false>
void tile_load(const void* from, int64_t stride) {
  mbuild::tile_load(Tile, from, stride);
}

template <int Tile>
void tile_store(void* to, int64_t stride) {
  mbuild::tile_store(Tile, to, stride);
}

template <int Sums, int X, int Weights>
void tile_dot_bf16() {
  mbuild::tile_dot_bf16(Sums, X, Weights);
}

template <int Sums, int X, int Weights>
void tile_dot_int8() {
  mbuild::tile_dot_int8(Sums, X, Weights);
}

}  // namespace
}  // namespace mbuild

#define MBUILD_AMX
#define MBUILD_VNNI 1
#include "isa/avx512_bf16.h"
#include "isa/x86_integers.h"
#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAmxEmulatedKernels = kernel_table("amx_emulated", &kIntegerOpList);
}
