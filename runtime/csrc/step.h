#pragma once

#include <cstdint>
#include <vector>

namespace mbuild {

using RequestId = int64_t;

// One forward pass as flat arrays. Prefill chunks, decode tokens and drafts are all just rows.
struct Step {
  std::vector<RequestId> requests;           // [sequences]
  std::vector<int32_t> sequence_offsets{0};  // [sequences + 1], into the rows

  // [rows]. In a step planned ahead, -1 - i stands for sample i of the step before. The rows that
  // take an image's embedding are numbered from kImageToken.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;  // [rows]
  int32_t image_rows = 0;

  // Page i of sequence s in group g is page_table[table_offsets[g * sequences + s] + i].
  // Only the pages that the rows can see are listed, so an offset may be negative.
  std::vector<int32_t> table_offsets;
  std::vector<int32_t> page_table;

  // The rows whose logits are wanted: none for an unfinished prefill, several with drafts.
  std::vector<int32_t> sample_rows;
  std::vector<int32_t> sample_offsets{0};  // [sequences + 1], into sample_rows
};

}  // namespace mbuild
