// The CPU kernels. They know shapes, not models; mbuild_plugins/reference.py defines what each
// computes.
//
// Every kernel is batch-invariant: the bits of an output row depend on that row's inputs alone,
// never on the other rows, the tiling or the thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "thread_pool.h"

namespace mbuild {

enum class Bf16 : uint16_t {};
enum class Fp8 : uint8_t {};  // e4m3, without NaN: the builder refuses it

// One pair of BF16 inputs for each of 16 outputs fills a cache line and an AVX-512 register.
constexpr int kPanelWidth = 16;
// Inputs are padded to whole quads, which fill a cache line in FP8.
constexpr int kQuad = 4;
// A page of keys is one panel, so attention runs on the GEMM's tiles.
constexpr int kPageTokens = kPanelWidth;
constexpr int kMaxHeadDim = 256;
// In a step, the token kImageToken + i stands for row i of its image embeddings.
constexpr int32_t kImageToken = 1 << 30;

// Dense and row-major.
struct Matrix {
  float* data;
  int64_t rows, columns;

  float* row(int64_t index) const { return data + index * columns; }
};

// A weight [outputs, inputs], stored zero-padded as [outputs / 16][inputs / 2][16][2].
struct Panels {
  const void* data;
  int64_t outputs, inputs;
  const float* scales;  // one per output for FP8 weights; null for BF16 ones
};

// The rows of one step, and where one layer group keeps their keys and values.
struct PagedBatch {
  int sequences;
  const int32_t* sequence_offsets;  // [sequences + 1]: a sequence's rows, at consecutive positions
  const int32_t* positions;         // [rows]
  const int32_t* table_offsets;     // [sequences]: page i of s is page_table[table_offsets[s] + i]
  const int32_t* page_table;
};

struct AttentionLayer {
  int heads, kv_heads, head_dim;
  int window;  // includes the current token; 0 is full attention
  float query_scale_beta;
  int query_scale_length;
  std::byte*
      cache;  // this layer's part of page 0: [kv_heads][keys, values][kPageTokens * head_dim]
  int64_t page_bytes;
  bool fp8;  // or else BF16
};

// One head of some of an image's patches.
struct ImagePart {
  int64_t head, first_row, rows;
};

struct Kernels {
  const char* name;
  void (*embedding)(ThreadPool&, const int32_t* tokens, const Panels& table, Matrix images,
                    Matrix out);
  void (*rotary_table)(ThreadPool&, const int32_t* positions, const float* frequencies,
                       float amplitude, Matrix out);
  void (*rms_norm)(ThreadPool&, Matrix x, const float* weight, float epsilon, Matrix out);
  void (*add_rms_norm)(ThreadPool&, Matrix residual, Matrix x, const float* weight, float epsilon,
                       Matrix out, Matrix sum);
  void (*gemm)(ThreadPool&, Matrix x, const Panels& weight, Matrix out);
  void (*bias_add)(ThreadPool&, Matrix x, const float* bias, Matrix out);
  void (*swiglu)(ThreadPool&, Matrix gate_up, Matrix out);
  void (*gather_rows)(ThreadPool&, Matrix x, const int32_t* rows, Matrix out);
  void (*attention)(ThreadPool&, Matrix qkv, Matrix rotary, const PagedBatch&,
                    const AttentionLayer&, Matrix out);
  void (*grid_rotary_table)(ThreadPool&, Matrix coordinates, const float* frequencies, Matrix out);
  void (*image_attention)(ThreadPool&, Matrix qkv, Matrix rotary, const ImagePart&, Matrix out);
  void (*residual_add)(ThreadPool&, Matrix residual, Matrix x, Matrix out);
  void (*gelu)(ThreadPool&, Matrix x, Matrix out);

  // For the sampler. `exp_sum` writes out[i] = exp((x[i] - shift) * scale) and returns their sum.
  float (*max)(const float* x, int64_t count);
  double (*exp_sum)(const float* x, int64_t count, float shift, float scale, float* out);
};

// The versions that this processor can run, fastest first.
std::vector<std::string> available_kernels();

// Throws std::invalid_argument unless `name` is available.
const Kernels& find_kernels(const std::string& name);

}  // namespace mbuild
