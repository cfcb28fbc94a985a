// out = x * weight^T for int4, int8 and NVFP4 weights, with activations rounded to int8.
//
// A task owns a block of rows and kTaskWidth outputs, and reads its weights in their stored order.
// For a few rows it unpacks them in registers, and for more it unpacks each chunk once, into L1.
#pragma once

#include "ops/integer/tile.h"

namespace mbuild {
namespace {

// `Size` is the number of activations that share a scale, and must divide the weight's groups.
template <class Codes, int Size>
class IntegerGemm {
 public:
  IntegerGemm(ThreadPool& pool, Matrix x, const IntegerWeight<Codes>& weight, Matrix out)
      : pool_(pool),
        x_(x),
        weight_(weight),
        out_(out),
        depth_(round_up(x.columns, Size)),
        chunks_(ceil_div(depth_, kChunkDepth)) {}

  void run() {
    round_rows();
    const int64_t block_rows = rows_per_block();
    const int64_t column_blocks = ceil_div(out_.columns, kTaskWidth);
    pool_.reserve_thread_scratch(sizeof(Workspace));
    pool_.parallel_for(
        ceil_div(x_.rows, block_rows) * column_blocks, [&](int64_t task, int thread) {
          const int64_t row = task / column_blocks * block_rows;
          run_task(row, min_of(block_rows, x_.rows - row), task % column_blocks * kTaskWidth,
                   *static_cast<Workspace*>(pool_.thread_scratch(thread)));
        });
  }

 private:
  static constexpr int kTaskWidth = 4 * kPanelWidth, kMaxRows = 192;
  static constexpr int kChunkBlocks = kChunkDepth / Size;
  static constexpr int kPanelVectors = kPanelWidth / kLanes;
  static constexpr int kTileVectors = kIntegerTileVectors / Codes::kPlanes;
  // The panels that are multiplied together.
  static constexpr int kPanels = ceil_div(kTileVectors, kPanelVectors);
  static constexpr int kSumStride = kPanels * kPanelWidth;
  // Unpacking in registers takes three more of them.
  static constexpr int kMaxRowsInRegisters =
      max_of(1, min_of(4, (kRegisters - 7) / (kPanels * kPanelVectors * Codes::kPlanes)));

  struct Workspace {
    Bytes unpacked[kChunkDepth / kQuad * kIntegerTileVectors];
    ChunkScales scales[kPanels];
    float sums[kMaxRows * kSumStride];
  };

  // The blocks of rows are equal, and if possible stay in L2, since every panel rereads them.
  int64_t rows_per_block() const {
    constexpr int64_t kCachedBytes = 256 << 10;
    const int64_t fitting = kCachedBytes / (chunks_ * kChunkBlocks * sizeof(Int8Block<Size>));
    const int64_t limit = min_of(kMaxRows, max_of(48, fitting));
    return round_up(ceil_div(x_.rows, ceil_div(x_.rows, limit)), kIntegerTileRows);
  }

  // Blocks are stored as [chunk][row][kChunkBlocks].
  Int8Block<Size>* blocks(int64_t row, int64_t input) const {
    return blocks_ + (input / kChunkDepth * x_.rows + row) * kChunkBlocks +
           input % kChunkDepth / Size;
  }

  void round_rows() {
    blocks_ = static_cast<Int8Block<Size>*>(
        pool_.shared_scratch(chunks_ * x_.rows * kChunkBlocks * sizeof(Int8Block<Size>)));
    for_each_row(pool_, x_, [&](int64_t row) {
      for (int64_t input = 0; input < depth_; input += Size) {
        round_block<Codes>(x_.row(row) + input, x_.columns - input, *blocks(row, input));
      }
    });
  }

  void run_task(int64_t row, int64_t rows, int64_t first_output, Workspace& workspace) const {
    if (!weight_.groups.asymmetric()) {
      for (ChunkScales& panel : workspace.scales) {
        for (float& zero : panel.zero_points) zero = Codes::kMiddle * Codes::kZeroPointSteps;
      }
    }
    const int64_t end = min_of(first_output + kTaskWidth, out_.columns);
    for (int64_t output = first_output; output < end;) {
      if (kPanels > 1 && end - output > kSumStride - kPanelWidth) {
        run_panels<kPanels>(row, rows, output, workspace);
        output += kSumStride;
      } else {
        run_panels<1>(row, rows, output, workspace);
        output += kPanelWidth;
      }
    }
  }

  template <int Panels>
  void run_panels(int64_t row, int64_t rows, int64_t output, Workspace& workspace) const {
    std::memset(workspace.sums, 0, rows * kSumStride * sizeof(float));
    for (int64_t input = 0; input < depth_; input += kChunkDepth) {
      const int64_t depth = min_of(kChunkDepth, depth_ - input);
      for (int panel = 0; panel < Panels; ++panel) {
        read_groups(output + panel * kPanelWidth, input, depth, workspace.scales[panel]);
      }
      const Chunk chunk{workspace.scales, 0, depth / Size,
                        weight_.groups.shift() - __builtin_ctz(Size)};
      if (rows > kMaxRowsInRegisters) {
        multiply_many_rows<Panels>(blocks(row, input), rows, output, input, chunk, workspace);
        continue;
      }
      with_rows<kMaxRowsInRegisters>(rows, [&]<int Rows>(Count<Rows>) {
        run_integer_tile<Rows, Panels * kPanelVectors, Codes::kPlanes, kSumStride>(
            blocks(row, input), stored(output, input), chunk, workspace.sums);
      });
    }
    write(row, rows, output, min_of(Panels * kPanelWidth, out_.columns - output), workspace.sums);
  }

  StoredCodes<Codes, Size> stored(int64_t output, int64_t input) const {
    return {weight_.at(output, input), weight_.panel_bytes};
  }

  MBUILD_INLINE void read_groups(int64_t output, int64_t input, int64_t depth,
                                 ChunkScales& to) const {
    const Groups& groups = weight_.groups;
    const int64_t index = groups.index(output, groups.group_of(input));
    const int64_t count = (groups.group_of(depth - 1) + 1) * kPanelWidth;
    groups.prefetch(index + 2 * count, count);
    groups.read_scales(index, count, to.scales);
    if (groups.asymmetric()) groups.read_zero_points(index, count, to.zero_points);
  }

  template <int Panels>
  void multiply_many_rows(const Int8Block<Size>* x, int64_t rows, int64_t output, int64_t input,
                          Chunk chunk, Workspace& workspace) const {
    constexpr int kVectors = min_of(kTileVectors, Panels * kPanelVectors);
    const int64_t tiles = ceil_div(rows, kIntegerTileRows);
    // Each tile requests its share of the next chunk.
    const int64_t bytes = chunk.blocks * StoredCodes<Codes, Size>::kBlockBytes;
    const int64_t share = round_up(ceil_div(bytes, tiles * Panels * kPanelVectors / kVectors), 64);
    int64_t requested = 0;

    for (int first = 0; first < Panels * kPanelWidth; first += kVectors * kLanes) {
      unpack<kVectors>(stored(output + first, input), chunk.blocks, workspace.unpacked);
      chunk.first_lane = first;
      // Tiles of near-equal height keep the multipliers busier than a short last one.
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        for (int panel = 0; panel < Panels && requested < bytes; ++panel) {
          prefetch_bytes(weight_.at(output, input), panel * weight_.panel_bytes + bytes + requested,
                         share);
        }
        requested += share;
        const int64_t height = ceil_div(rows - row, tiles - tile);
        with_rows<kIntegerTileRows>(height, [&]<int Rows>(Count<Rows>) {
          run_integer_tile<Rows, kVectors, Codes::kPlanes, kSumStride>(
              x + row * kChunkBlocks, UnpackedCodes<Codes, Size>{workspace.unpacked}, chunk,
              workspace.sums + row * kSumStride + first);
        });
        row += height;
      }
    }
  }

  template <int Vectors>
  static void unpack(StoredCodes<Codes, Size> from, int64_t blocks, Bytes* __restrict to) {
    for (int64_t block = 0; block < blocks; ++block, from.block += from.kBlockBytes) {
      MBUILD_UNROLLED(int vector = 0; vector < Vectors; ++vector) {
        MBUILD_UNROLLED(int i = 0; i < Size / kQuad * Codes::kPlanes; ++i) {
          *to++ = from.load(vector, i / Codes::kPlanes, i % Codes::kPlanes);
        }
      }
    }
  }

  void write(int64_t first_row, int64_t rows, int64_t output, int64_t outputs,
             const float* sums) const {
    for_each_vector(outputs, [&](int64_t i, int count) {
      const Floats scale = load(weight_.groups.output_scales() + output + i, count) * Codes::kGain;
      for (int64_t row = 0; row < rows; ++row) {
        store(out_.row(first_row + row) + output + i, load(sums + row * kSumStride + i) * scale,
              count);
      }
    });
  }

  ThreadPool& pool_;
  const Matrix x_;
  const IntegerWeight<Codes> weight_;
  const Matrix out_;
  const int64_t depth_, chunks_;
  Int8Block<Size>* blocks_ = nullptr;
};

template <class Codes, bool Asymmetric>
void integer_gemm(ThreadPool& pool, const Operands& in) {
  const Matrix x = in.matrix(0, in.width(0)), out = in.matrix(1, in.width(1));
  const IntegerWeight<Codes> weight(in, out.columns, x.columns, Asymmetric);
  if (x.rows == 0) return;
  if constexpr (!std::is_same_v<Codes, E2m1Codes>) {
    if (weight.groups.size() > 16) return IntegerGemm<Codes, 32>(pool, x, weight, out).run();
  }
  IntegerGemm<Codes, 16>(pool, x, weight, out).run();
}

}  // namespace
}  // namespace mbuild
