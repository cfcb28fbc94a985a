// The AMX kernels, over plain C++ versions of the functions in isa/amx_instructions.h.
#include <cstring>

#include "emulated_avx512.h"

namespace {

struct TileRegister {
  int rows, row_bytes;
  uint8_t bytes[16][64];

  template <class Number>
  Number at(int row, int column) const {
    Number value;
    std::memcpy(&value, bytes[row] + column * sizeof value, sizeof value);
    return value;
  }
};

thread_local TileRegister tiles[8];

// The processor faults on a tile that has no shape, and on shapes that do not fit together.
TileRegister& configured(int number) {
  if (tiles[number].rows == 0) __builtin_trap();
  return tiles[number];
}

template <class Update>
void update_sums(int sums, int x, int weights, const Update& update) {
  TileRegister &c = configured(sums), &a = configured(x), &b = configured(weights);
  if (c.rows != a.rows || a.row_bytes != 4 * b.rows || c.row_bytes != b.row_bytes) __builtin_trap();
  for (int row = 0; row < c.rows; ++row) update(c.bytes[row], a, row, b);
}

void tile_release() { std::memset(tiles, 0, sizeof tiles); }

void tile_configure(const void* config) {
  tile_release();
  const auto* bytes = static_cast<const uint8_t*>(config);
  for (int i = 0; i < 8; ++i) tiles[i].rows = bytes[48 + i], tiles[i].row_bytes = bytes[16 + 2 * i];
}

template <int Tile>
void tile_zero() {
  std::memset(configured(Tile).bytes, 0, sizeof tiles[Tile].bytes);
}

template <int Tile, bool Streamed = false>
void tile_load(const void* from, int64_t stride) {
  TileRegister& tile = configured(Tile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.bytes[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
  }
}

template <int Tile>
void tile_store(void* to, int64_t stride) {
  const TileRegister& tile = configured(Tile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.bytes[row], tile.row_bytes);
  }
}

// The even and the odd inputs are summed apart, and then added to the sum.
void dot_bf16(uint8_t* sums, const TileRegister& x, int row, const TileRegister& weights) {
  __m512 sum, even{}, odd{};
  for (int k = 0; k < weights.rows; ++k) {
    const Dwords a = Dwords{} + x.at<uint32_t>(row, k), b = weights.at<Dwords>(k, 0);
    even += (__m512)(a << 16) * (__m512)(b << 16);
    odd += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
  }
  std::memcpy(&sum, sums, sizeof sum);
  for (int i = 0; i < 16; ++i) sum[i] = flush(flush(sum[i]) + flush(even[i] + odd[i]));
  std::memcpy(sums, &sum, sizeof sum);
}

void dot_int8(uint8_t* sums, const TileRegister& x, int row, const TileRegister& weights) {
  using Signed = int32_t __attribute__((vector_size(64)));
  Signed sum;
  std::memcpy(&sum, sums, sizeof sum);
  for (int k = 0; k < 4 * weights.rows; ++k) {
    const Signed bytes = (Signed)(weights.at<Dwords>(k / 4, 0) << (24 - k % 4 * 8)) >> 24;
    sum += bytes * int32_t{x.at<int8_t>(row, k)};
  }
  std::memcpy(sums, &sum, sizeof sum);
}

template <int Sums, int X, int Weights>
void tile_dot_bf16() {
  update_sums(Sums, X, Weights, dot_bf16);
}

template <int Sums, int X, int Weights>
void tile_dot_int8() {
  update_sums(Sums, X, Weights, dot_int8);
}

}  // namespace

#define MBUILD_AMX
#define MBUILD_VNNI 1
#include "isa/avx512_bf16.h"
#include "isa/x86_integers.h"
#include "ops/all.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const Kernels kAmxEmulatedKernels = kernel_table("amx_emulated", &kIntegerOpList);
}
