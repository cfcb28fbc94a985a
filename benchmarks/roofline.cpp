// Loops that only read or only multiply, with which cpu_roofline.py measures the machine's peaks.
#include <immintrin.h>

#include <cstdint>

namespace {

#if defined(__AVX512F__)
using Vector = __m512;
#else
using Vector = __m256;
#endif

}  // namespace

// Reads `streams` equal parts side by side. Which number is fastest differs among processors.
extern "C" float read_bytes(const Vector* data, int64_t bytes, int64_t streams) {
  constexpr int kStride = 4, kAheadBytes = 1024;
  const int64_t part = bytes / sizeof(Vector) / streams;
  Vector sums[kStride] = {};
  for (int64_t i = 0; i + kStride <= part; i += kStride) {
    for (int64_t stream = 0; stream < streams; ++stream) {
#pragma GCC unroll 4
      for (int j = 0; j < kStride; ++j) {
        const Vector* from = data + stream * part + i + j;
        __builtin_prefetch(reinterpret_cast<const char*>(from) + kAheadBytes);
        sums[j] += *from;
      }
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

#if defined(__AMX_TILE__)
// The caller has opened an engine on the AMX kernels, so the process may use the tiles.
extern "C" int64_t multiply(int64_t rounds) {
  alignas(64) uint8_t config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  asm volatile("ldtilecfg %0" ::"m"(config));
  for (int64_t round = 0; round < rounds / 8; ++round) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_release();
  return rounds / 8 * 4 * 16 * 16 * 64;
}

// A block of 32 inputs fills half of an instruction, so bytes go no faster than BF16.
extern "C" int64_t multiply_bytes(int64_t rounds) { return multiply(rounds); }
#else
// Returns the floating-point operations that it did.
extern "C" int64_t multiply(int64_t rounds) {
  constexpr int kChains = 12;
  Vector sums[kChains] = {}, a = {}, b = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#if defined(__AVX512BF16__)
      asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    }
  }
#if defined(__AVX512BF16__)
  return rounds * kChains * sizeof(Vector);
#else
  return rounds * kChains * sizeof(Vector) / 2;
#endif
}

// Returns the operations that it did on bytes. Without VNNI, a product needs an addition of its
// own.
extern "C" int64_t multiply_bytes(int64_t rounds) {
  constexpr int kChains = 12;
  Vector sums[kChains] = {}, a = {}, b = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#if defined(__AVX512VNNI__)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
      Vector product;
      asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                   : "+v"(sum), "=&v"(product)
                   : "v"(a), "v"(b));
#endif
    }
  }
  return rounds * kChains * sizeof(Vector) * 2;
}
#endif
