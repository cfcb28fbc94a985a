// Matrices of seeded numbers, and the small float types, written from their definitions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

// Any two numbers give 32 random bits, so that part of a matrix can be made alone.
inline uint32_t random_bits(uint64_t a, uint64_t b) {
  uint64_t x = (a + 1) * 0x9e3779b97f4a7c15 + b;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  return (x ^ x >> 27) * 0x94d049bb133111eb >> 32;
}

// A row-major matrix. Its allocation has no spare room, so AddressSanitizer sees a stray access.
struct Table {
  Table(int rows, int columns)
      : rows(rows), columns(columns), values(rows * columns, std::nanf("")) {}

  float* operator[](int row) { return values.data() + row * columns; }
  const float* operator[](int row) const { return values.data() + row * columns; }

  Table last(int count) const {
    Table part(count, columns);
    std::memcpy(part[0], (*this)[rows - count], count * columns * sizeof(float));
    return part;
  }

  bool same_bits(const Table& other) const {
    return values.size() == other.values.size() &&
           std::memcmp(values.data(), other.values.data(), values.size() * sizeof(float)) == 0;
  }

  int rows, columns;
  std::vector<float> values;
};

// The values lie evenly between -limit and limit.
inline Table noise(int rows, int columns, int seed, float limit = 1.7f) {
  Table table(rows, columns);
  float* values = table[0];
  for (int i = 0; i < rows * columns; ++i) {
    values[i] = int32_t(random_bits(seed, i)) * 0x1p-31f * limit;
  }
  return table;
}

// A type of IEEE's kind. No test gives it an infinity or a NaN.
struct FloatType {
  int exponent_bits, mantissa_bits;

  int smallest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  double decode(uint32_t bits) const {
    const int one = 1 << mantissa_bits, mantissa = bits % one;
    const int exponent = (bits >> mantissa_bits) % (1u << exponent_bits);
    const double magnitude = std::ldexp(exponent ? one + mantissa : 2 * mantissa,
                                        exponent + smallest_exponent() - 1 - mantissa_bits);
    return bits >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
  }

  // Rounds to nearest, ties to even.
  double round(double x) const {
    const int exponent = std::ilogb(x) > smallest_exponent() ? std::ilogb(x) : smallest_exponent();
    return std::ldexp(std::nearbyint(std::ldexp(x, mantissa_bits - exponent)),
                      exponent - mantissa_bits);
  }
};

constexpr FloatType kFloat32{8, 23}, kBfloat16{8, 7}, kFloat16{5, 10}, kE4m3{4, 3}, kE2m1{2, 1};
