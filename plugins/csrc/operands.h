// The operands of one instruction, as an op reads them. Each accessor checks what it returns, so a
// wrong program is an error and the kernels need no checks of their own.
//
// These are plain structs with out-of-line methods, because each instruction set includes them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mbuild {

// A dense, row-major matrix of activations.
struct Matrix {
  float* data;
  int64_t rows, columns;

  float* row(int64_t index) const { return data + index * columns; }
};

struct Activation {
  Matrix matrix;
  bool per_sample;  // it has a row for each sampled token, instead of for each token
};

struct WeightBytes {
  const void* data;
  size_t size;
};

struct Attribute {
  const char* name;
  double value;
};

// The KV cache: [pages][layers][kv_heads][keys, values][kPageTokens * head_dim].
// A page belongs to one layer group at a time, and `layers` counts the layers of one group.
struct KvCache {
  std::byte* memory;
  int32_t groups, layers, kv_heads, head_dim;
  bool fp8;                // or else BF16
  bool latent;             // a page has keys alone, whose first channels are the values too
  const int32_t* windows;  // [groups]
  int64_t layer_bytes;     // one layer's part of a page
};

// What the ops of a decoder read besides their operands. runtime/csrc/step.h defines the arrays.
struct StepContext {
  int32_t vocabulary;
  KvCache cache;
  int sequences = 0;
  const int32_t *tokens = nullptr, *positions = nullptr, *sample_rows = nullptr;
  const int32_t *sequence_offsets = nullptr, *table_offsets = nullptr, *page_table = nullptr;
};

template <class Item>
struct List {
  const Item* items;
  size_t size;
};

// Activations and weights are numbered in the order of the op's schema, with the outputs after the
// input activations. Every method throws std::invalid_argument if its check fails.
struct Operands {
  const char* op;
  List<const Activation*> activations;
  List<WeightBytes> weights;
  List<Attribute> attributes;
  const StepContext* context;  // null outside a decoder step

  void require(bool condition, const char* problem) const;
  int64_t width(size_t index) const;
  Matrix matrix(size_t index, int64_t width, bool per_sample) const;
  // Returns a matrix that has the same rows as activation 0.
  Matrix matrix(size_t index, int64_t width) const;
  const void* weight(size_t index, size_t bytes) const;
  // Returns a weight of `size` float32 values.
  const float* floats(size_t index, int64_t size) const;
  // Returns these operands without their first weights.
  Operands weights_from(size_t index) const;
  bool has_attribute(const char* name) const;
  double attribute(const char* name) const;
  const StepContext& step() const;
};

}  // namespace mbuild
