// The codes that the integer GEMM multiplies by. Each is read as unsigned bytes and a zero point.
//
// A panel is stored as [run][16 outputs][4 bytes], so each lane of a vector holds one output.
#pragma once

#include "ops/groups.h"
#include "ops/panels.h"

namespace mbuild {
namespace {

// An instruction set defines kSumsIn16Bits and kSignedWeights before this file, and these
// functions.
// Adds the products of each lane's weights and signed bytes. The first of a block has no `sums`.
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x);
MBUILD_INLINE Ints dot_bytes(Bytes weights, Bytes x, Ints sums);
// Returns what dot_bytes has summed in each lane, times `factor`.
MBUILD_INLINE Ints finish_dots(Ints sums, int factor);
// Replaces each byte, which is below 16, by that entry of the table.
MBUILD_INLINE Bytes look_up_nibbles(const uint8_t* table, Bytes nibbles);

constexpr int kRunBytes = kPanelWidth * kQuad;

MBUILD_INLINE Bytes load_nibbles(const uint8_t* from, bool high) {
  return (Bytes)(load_as<Words>(from) >> (high ? 4 : 0) & 0x0f0f0f0f);
}

struct Int4Codes {
  static constexpr int kPerByte = 2, kPlanes = 1, kZeroPointSteps = 8, kMiddle = 8, kOffset = 0;
  static constexpr float kGain = 1;

  // Returns four inputs of kLanes outputs, whose first run is at `first`.
  static MBUILD_INLINE Bytes load(const uint8_t* first, int quad, int /*plane*/) {
    return load_nibbles(first + quad / 2 * kRunBytes, quad % 2);
  }
};

// Twice an e2m1 value is an integer from -12 to 12.
struct E2m1Codes {
  static constexpr int kPerByte = 2, kPlanes = 1, kZeroPointSteps = 1, kMiddle = 12, kOffset = 0;
  static constexpr float kGain = 0.5f;

  static MBUILD_INLINE Bytes load(const uint8_t* first, int quad, int /*plane*/) {
    static constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_nibbles(kTable, Int4Codes::load(first, quad, 0));
  }
};

// A block of nibbles sums to at most 16 * 15 * 127 in each half of a lane, which fits 16 bits.
// Whole bytes would overflow, so there the low and the high nibbles are summed apart, as planes.
struct Int8Codes {
  static constexpr int kPerByte = 1, kPlanes = kSumsIn16Bits ? 2 : 1;
  static constexpr int kZeroPointSteps = 1, kMiddle = 128;
  // Where weights must be signed, this is subtracted from the codes and from their zero points.
  static constexpr int kOffset = kSignedWeights ? 128 : 0;
  static constexpr float kGain = 1;

  static MBUILD_INLINE Bytes load(const uint8_t* first, int quad, int plane) {
    const uint8_t* run = first + quad * kRunBytes;
    return kPlanes == 2 ? load_nibbles(run, plane) : load_as<Bytes>(run) ^ kOffset;
  }
};

template <class Codes>
struct IntegerWeight {
  IntegerWeight(const Operands& in, int64_t outputs, int64_t inputs, bool asymmetric)
      : groups(in, outputs, inputs, asymmetric),
        panel_bytes(round_up(inputs, kCodeMultiple) / Codes::kPerByte * kPanelWidth),
        codes(static_cast<const uint8_t*>(
            in.weight(0, ceil_div(outputs, kPanelWidth) * panel_bytes))) {}

  // Returns the run that starts at `input`, from `output` on.
  const uint8_t* at(int64_t output, int64_t input) const {
    return codes + output / kPanelWidth * panel_bytes + input / Codes::kPerByte * kPanelWidth +
           output % kPanelWidth * kQuad;
  }

  Groups groups;
  int64_t panel_bytes;
  const uint8_t* codes;
};

}  // namespace
}  // namespace mbuild
