// The ops that look up a step's tokens, in a BF16 or an int8 table.
#pragma once

#include "ops/groups.h"
#include "ops/panels.h"

namespace mbuild {
namespace {

struct Bf16Table {
  Bf16Table(const Operands& in, int64_t width) : values(in, in.step().vocabulary, width) {}

  void read(int64_t token, float* to) const {
    for (int64_t i = 0; i < values.inputs; ++i) to[i] = to_float(values.at(token, i));
  }

  Panels<Bf16> values;
};

struct Int8Table {
  Int8Table(const Operands& in, int64_t width)
      : codes(in, in.step().vocabulary, width), groups(in, in.step().vocabulary, width, false) {}

  void read(int64_t token, float* to) const {
    float scales[kLanes];
    for (int64_t i = 0; i < codes.inputs; ++i) {
      if (i % groups.size() == 0) {
        groups.read_scales(groups.index(token - token % kLanes, groups.group_of(i)), kLanes,
                           scales);
      }
      to[i] = (codes.at(token, i) - 128) * scales[token % kLanes] * groups.output_scales()[token];
    }
  }

  Panels<uint8_t, kQuad, kCodeMultiple> codes;
  Groups groups;
};

template <class Table>
void look_up_tokens(ThreadPool& pool, const Operands& in, Matrix images, Matrix out) {
  const int32_t* tokens = in.step().tokens;
  const Table table(in, out.columns);
  for_each_row(pool, out, [&](int64_t row) {
    if (tokens[row] < kImageToken) return table.read(tokens[row], out.row(row));
    std::memcpy(out.row(row), images.row(tokens[row] - kImageToken), out.columns * sizeof(float));
  });
}

template <class Table>
void embedding(ThreadPool& pool, const Operands& in) {
  look_up_tokens<Table>(pool, in, {}, in.matrix(0, in.width(0), false));
}

template <class Table>
void embedding_with_images(ThreadPool& pool, const Operands& in) {
  look_up_tokens<Table>(pool, in, in.matrix(0, in.width(0), false), in.matrix(1, in.width(0)));
}

}  // namespace
}  // namespace mbuild
