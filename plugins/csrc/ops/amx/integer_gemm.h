// out = x * weight^T on AMX, for int4, int8 and NVFP4 weights.
//
// The tiles give each block's exact dot products, which the vector units then scale and add just as
// ops/integer/tile.h does. So a few rows can take that path, and get the same bits.
#pragma once

#include "ops/amx/tiles.h"
#include "ops/integer/kernel.h"

namespace mbuild {
namespace {

template <class Codes, int Size>
class IntegerGemm : public IntegerKernel<Codes, Size> {
  using Base = IntegerKernel<Codes, Size>;
  using Base::kPanels, Base::kWidth;
  using Activations = Int8Chunk<Size>;

 public:
  using Base::Base;

  // A task is wide where rereading the rows for each task would have to come from L3.
  GemmKernel::Limits limits(int64_t longest_segment) const override {
    constexpr int64_t kCachedBytes = 512 << 10;
    const bool cached = longest_segment * this->row_bytes() <= kCachedBytes;
    return {.operand_bytes = this->rows_ * this->row_bytes() + kAmxRows * sizeof(Activations),
            .workspace_bytes = sizeof(Workspace),
            .tile_rows = kAmxRows,
            .task_rows = kMaxRows,
            .task_outputs = cached ? kWidth : kMaxOutputs};
  }

  // The tiles take whole chunks of whole tiles of rows, so what lies past the ends is cleared.
  void convert_row(const float* from, int64_t row) const override {
    Activations* last = this->chunks(row, this->depth_ - 1);
    if (this->depth_ % kChunkDepth) *last = {};
    if (row + 1 == this->rows_) std::memset(last + 1, 0, kAmxRows * sizeof(Activations));
    Base::convert_row(from, row);
  }

  void run_task(const GemmTask& task, void* memory) const override {
    if (task.rows <= Base::kMaxRowsInRegisters) return this->run_few_rows(task);
    const TileShapes shapes(kAmxRows, Size);
    Workspace& workspace = *static_cast<Workspace*>(memory);
    this->start(workspace.stored);
    for (int64_t input = 0; input < this->depth_; input += kChunkDepth) {
      for (int64_t column = 0; column < task.outputs; column += kWidth) {
        multiply_chunk(task, column, input, workspace);
      }
    }
  }

 private:
  static constexpr int kMaxRows = 512, kMaxOutputs = 4 * kWidth;
  static constexpr int kBlocks = Activations::kBlocks, kBlockQuads = Size / kQuad;

  // One panel's chunk as signed bytes, each kZeroPointSteps times a code less its zero point.
  struct Unpacked {
    Bytes codes[kBlocks][kBlockQuads];
    Floats scales[kBlocks];
    Floats zero_points[kBlocks];  // what could not be subtracted without overflowing a byte
  };

  struct Workspace {
    Unpacked panels[kPanels];
    Ints dots[kBlocks][kAmxRows];
    ChunkScales stored[kPanels];
    float sums[kMaxOutputs / kWidth][kMaxRows * kWidth];
  };

  // A tile of rows and a panel.
  struct Product {
    const Activations* x;
    const Unpacked* weights;
    float* sums;
  };

  void multiply_chunk(const GemmTask& task, int64_t column, int64_t input,
                      Workspace& workspace) const {
    const Chunk chunk = this->read_chunk(task, column, input, workspace.stored);
    const bool last = input + kChunkDepth >= this->depth_;
    const int64_t products = ceil_div(task.rows, kAmxRows) * kPanels;
    const uint8_t* next = column + kWidth < task.outputs
                              ? this->weight_.at(task.first_output + column + kWidth, input)
                          : last ? this->weight_.at(task.next_output, 0)
                                 : this->weight_.at(task.first_output, input + kChunkDepth);
    Prefetcher<kPanels> ahead(
        [&](int panel) { return past(next, panel * this->weight_.panel_bytes); },
        kChunkDepth / Codes::kPerByte * kPanelWidth,
        (products + 1) * kBlocks / 4 + kPanels * kBlocks / 4);

    bool centred = true;
    for (int panel = 0; panel < kPanels; ++panel) {
      centred &= unpack(this->weight_.at(Base::panel_output(task, column, panel), input), chunk,
                        chunk.panels[panel], workspace.panels[panel], ahead);
    }
    float* sums = workspace.sums[column / kWidth];
    const auto product = [&](int64_t i) -> Product {
      const int64_t row = i / kPanels * kAmxRows;
      return {this->chunks(task.first_row + row, input), workspace.panels + i % kPanels,
              sums + row * kWidth + i % kPanels * kPanelWidth};
    };
    const auto step = centred ? run_step<true, false> : run_step<true, true>;
    run_step<false, false>({}, product(0), false, workspace.dots, ahead);
    for (int64_t i = 0; i < products; ++i) {
      const int64_t row = i / kPanels * kAmxRows, end = min_of(row + kAmxRows, task.rows);
      for (int64_t r = row + i % kPanels; last && r < end; r += kPanels) {
        request_floats(task.row(r) + column, kWidth);
      }
      step(product(i), i + 1 < products ? product(i + 1) : Product{}, input > 0, workspace.dots,
           ahead);
      if (last && i % kPanels == kPanels - 1) this->write(task, column, row, end, sums);
    }
  }

  // Returns whether every zero point was subtracted whole.
  static bool unpack(const uint8_t* from, const Chunk& chunk, const ChunkScales& stored,
                     Unpacked& to, Prefetcher<kPanels>& ahead) {
    constexpr int kSteps = Codes::kZeroPointSteps, kShift = __builtin_ctz(kSteps);
    const Floats limit = splat(128);
    Words left_over{};
    for (int64_t block = 0; block < chunk.blocks; ++block) {
      if (block % 4 == 0) ahead.request();
      const int64_t group = (block >> chunk.blocks_per_group_shift) * kPanelWidth;
      const Floats zero = load(stored.zero_points + group);
      const Floats subtracted = Codes::kPerByte == 1 ? limit : (zero < limit ? zero : limit);
      const Bytes zeros = (Bytes)((Words) __builtin_convertvector(subtracted, Ints) * 0x01010101);
      MBUILD_UNROLLED(int quad = 0; quad < kBlockQuads; ++quad) {
        to.codes[block][quad] = (Bytes)((Words)Codes::load(from, quad, 0) << kShift) - zeros;
      }
      from += StoredCodes<Codes, Size>::kBlockBytes;
      to.scales[block] = load(stored.scales + group) * splat(1.0f / kSteps);
      to.zero_points[block] = (zero - subtracted) * splat(kSteps);
      left_over |= (Words)to.zero_points[block];
    }
    for (int64_t block = chunk.blocks; block < kBlocks; ++block) {
      to.scales[block] = to.zero_points[block] = Floats{};
    }
    return !across_lanes(left_over, [](Words a, Words b) { return a | b; })[0];
  }

  // Adds the dots of `ready` to its sums, while the tiles replace them with those of `next`.
  // Tiles are not renamed, so they take turns, and a result is stored three blocks later.
  template <bool Adds, bool Corrects>
  __attribute__((noinline)) static void run_step(const Product& ready, const Product& next,
                                                 bool resume, Ints (*dots)[kAmxRows],
                                                 Prefetcher<kPanels>& ahead) {
    const auto [x, weights, sums_at] = ready;
    const Activations* next_x = next.x;
    const Unpacked* next_weights = next.weights;
    Floats sums[kAmxRows];
    MBUILD_UNROLLED(int r = 0; r < kAmxRows; ++r) {
      sums[r] = Adds && resume ? load(sums_at + r * kWidth) : Floats{};
    }
    const auto run_block = [&]<int Turn>(Count<Turn>, int block) __attribute__((always_inline)) {
      if (next_x) {
        tile_load<4 + Turn % 2>(next_x->codes[block], sizeof(Activations));
        tile_load<6 + Turn % 2>(next_weights->codes[block], kCacheLine);
      }
      if (block < 3 ? Adds : next_x != nullptr) {
        tile_store<(Turn + 1) % 4>(dots[(block + kBlocks - 3) % kBlocks], kCacheLine);
      }
      if (next_x) {
        tile_zero<Turn>();
        tile_dot_int8<Turn, 4 + Turn % 2, 6 + Turn % 2>();
      }
      if constexpr (Adds) {
        const Floats scale = weights->scales[block], zero = weights->zero_points[block];
        MBUILD_UNROLLED(int r = 0; r < kAmxRows; ++r) {
          Floats exact = to_floats(dots[block][r]);
          if constexpr (Corrects) exact = multiply_add(zero, splat(x[r].corrections[block]), exact);
          sums[r] = multiply_add(exact, scale * x[r].scales[block], sums[r]);
        }
      }
    };
#pragma GCC unroll 1
    for (int block = 0; block < kBlocks; block += 4) {
      ahead.request();
      run_block(Count<0>{}, block);
      run_block(Count<1>{}, block + 1);
      run_block(Count<2>{}, block + 2);
      run_block(Count<3>{}, block + 3);
    }
    if constexpr (Adds) {
      MBUILD_UNROLLED(int r = 0; r < kAmxRows; ++r) store(sums_at + r * kWidth, sums[r]);
    }
  }
};

}  // namespace
}  // namespace mbuild
