// The CPU kernels. They know shapes, not models. mbuild_plugins/reference.py defines what each
// computes, and ops/all.h lists them.
//
// Every kernel is batch-invariant: the bits of an output row depend on that row's inputs alone,
// never on the other rows, the tiling or the thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "operands.h"
#include "thread_pool.h"

namespace mbuild {

enum class Bf16 : uint16_t {};
enum class Fp8 : uint8_t {};  // e4m3. The builder refuses weights that hold its NaN.

// One pair of BF16 inputs for each of 16 outputs fills a cache line and an AVX-512 register.
constexpr int kPanelWidth = 16;
// Inputs are padded to a multiple of four, which fills a cache line in FP8.
constexpr int kQuad = 4;
// A page of keys is one panel, so attention runs on the GEMM's tiles.
constexpr int kPageTokens = kPanelWidth;
// The most channels of a head, and of any key: a latent with its rotary key has more.
constexpr int kMaxHeadDim = 256, kMaxKeyDim = 640;
// In a step, the token kImageToken + i stands for row i of the step's image embeddings.
constexpr int32_t kImageToken = 1 << 30;

// One plugin op. `run` reads and checks all of its operands even when they have no rows, which is
// how a program is checked before its first step.
struct Op {
  const char* name;
  void (*run)(ThreadPool&, const Operands&);
};

// The kernels of one instruction set.
struct Kernels {
  const char* name;
  List<Op> ops;
  const List<Op>* integer_ops;

  // The sampler's reductions. `exp_sum` writes out[i] = exp((x[i] - shift) * scale), and returns
  // the sum of those values.
  float (*max)(const float* x, int64_t count);
  double (*exp_sum)(const float* x, int64_t count, float shift, float scale, float* out);
};

// The integer ops that are built for VNNI or `sdot`, apart from any instruction set's other ops.
extern const List<Op> kAvx2VnniOps, kAvx512VnniOps, kNeonDotprodOps;

// Returns the names of the instruction sets that this processor can run, fastest first.
std::vector<std::string> available_kernels();

// Both throw std::invalid_argument if there is nothing of that name.
const Kernels& find_kernels(const std::string& name);
const Op& find_op(const Kernels& kernels, const std::string& name);

}  // namespace mbuild
