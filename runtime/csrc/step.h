// The description of one forward pass, which the scheduler writes and an executor reads.
#pragma once

#include <cstdint>
#include <vector>

namespace mbuild {

using RequestId = int64_t;

// Consecutive positions of a prompt whose logits give the log-probabilities of the tokens after
// them.
struct ScoredSpan {
  RequestId request;
  int32_t first_position, count, first_row;
};

// One forward pass as flat arrays. Each token is one row, whether it is prefill, decode or draft.
// mbuild_plugins/step_inputs.py lists the arrays that are inputs of the graph.
struct Step {
  std::vector<RequestId> requests;           // [sequences]
  std::vector<int32_t> sequence_offsets{0};  // [sequences + 1], into the rows

  // [rows]. In a step planned ahead, the placeholder -1 - i stands for sample i of the previous
  // step. The rows that take an image embedding are numbered from kImageToken.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;  // [rows]
  int32_t image_rows = 0;

  // Page i of sequence s in group g is page_table[table_offsets[g * sequences + s] + i].
  // Only the pages that the tokens attend to are listed, so an offset may be negative.
  std::vector<int32_t> table_offsets;
  std::vector<int32_t> page_table;

  // The rows whose logits are computed: those that are sampled, and then those of `scored_spans`.
  // An unfinished prefill samples none.
  std::vector<int32_t> sample_rows;
  std::vector<int32_t> sample_offsets{0};  // [sequences + 1], into sample_rows
  std::vector<ScoredSpan> scored_spans;

  // [sequences]. The number of draft tokens that the step verifies. They are the sequence's last
  // rows, and logits are computed for them and for the row before them.
  std::vector<int32_t> draft_counts;
};

}  // namespace mbuild
