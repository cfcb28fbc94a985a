// out = x * weight^T for int4, int8 and NVFP4 weights, in vector registers.
// For more than a few rows, each chunk of the weights is unpacked once, into L1.
#pragma once

#include "ops/integer/kernel.h"
#include "ops/prefetcher.h"

namespace mbuild {
namespace {

template <class Codes, int Size>
class IntegerGemm : public IntegerKernel<Codes, Size> {
  using Base = IntegerKernel<Codes, Size>;
  using Base::kPanels, Base::kTileVectors, Base::kWidth;

 public:
  using Base::Base;

  // If possible a task's rows stay in L2, since every panel rereads them.
  GemmKernel::Limits limits(int64_t /*longest_segment*/) const override {
    constexpr int64_t kCachedBytes = 256 << 10;
    return {.operand_bytes = size_t(this->rows_ * this->row_bytes()),
            .workspace_bytes = sizeof(Workspace),
            .tile_rows = kIntegerTileRows,
            .task_rows = min_of(kMaxRows, max_of(48, kCachedBytes / this->row_bytes())),
            .task_outputs = kTaskWidth};
  }

  void run_task(const GemmTask& task, void* memory) const override {
    if (task.rows <= Base::kMaxFewRows) return this->run_few_rows(task);
    Workspace& workspace = *static_cast<Workspace*>(memory);
    this->start(workspace.scales);
    for (int64_t column = 0; column < task.outputs; column += kWidth) {
      std::memset(workspace.sums, 0, task.rows * kWidth * sizeof(float));
      this->prefetch_first_scales(Base::next_output(task, column));
      for (int64_t input = 0; input < this->depth_; input += kChunkDepth) {
        multiply_chunk(task, column, input, workspace);
      }
      this->write(task, column, 0, task.rows, workspace.sums);
    }
  }

 private:
  using Ahead = Prefetcher<kPanels>;

  static constexpr int kMaxRows = 192;

  struct Workspace {
    Bytes unpacked[kChunkDepth / kQuad * kIntegerTileVectors];
    ChunkScales scales[kPanels];
    float sums[kMaxRows * kWidth];
  };

  void multiply_chunk(const GemmTask& task, int64_t column, int64_t input,
                      Workspace& workspace) const {
    constexpr int kTileWidth = kTileVectors * kLanes;
    Chunk chunk = this->read_chunk(task, column, input, workspace.scales);
    const int64_t tiles = ceil_div(task.rows, kIntegerTileRows);
    const bool last = input + kChunkDepth >= this->depth_;
    const int64_t output = task.first_output + column;
    const int64_t next = Base::next_output(task, column);
    const uint8_t* codes =
        last ? this->weight_.at(next, 0) : this->weight_.at(output, input + kChunkDepth);
    Ahead ahead([&](int panel) { return past(codes, panel * this->weight_.panel_bytes); },
                kChunkDepth / Codes::kPerByte * kPanelWidth,
                tiles * kWidth / kTileWidth * chunk.blocks);

    for (int first = 0; first < kWidth; first += kTileWidth) {
      unpack(this->stored(task, column + first, input), chunk.blocks, workspace.unpacked);
      chunk.first_lane = first;
      // Tiles of near-equal height keep the multipliers busier than a short last one.
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t height = ceil_div(task.rows - row, tiles - tile);
        with_rows<kIntegerTileRows>(height, [&]<int Rows>(Count<Rows>) {
          run_integer_tile<Rows, kTileVectors, Codes::kPlanes, kWidth>(
              this->chunks(task.first_row + row, input),
              UnpackedCodes<Codes::kPlanes, Size, Ahead>{workspace.unpacked, ahead}, chunk,
              workspace.sums + row * kWidth + first);
        });
        row += height;
      }
    }
  }

  static void unpack(StoredCodes<Codes, Size> from, int64_t blocks, Bytes* __restrict to) {
    for (int64_t block = 0; block < blocks; ++block, from.block += from.kBlockBytes) {
      MBUILD_UNROLLED(int vector = 0; vector < kTileVectors; ++vector) {
        MBUILD_UNROLLED(int i = 0; i < Size / kQuad * Codes::kPlanes; ++i) {
          *to++ = from.load(vector, i / Codes::kPlanes, i % Codes::kPlanes);
        }
      }
    }
  }
};

}  // namespace
}  // namespace mbuild
