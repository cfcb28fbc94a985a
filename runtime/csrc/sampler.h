#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels.h"

namespace mbuild {

// SamplingParams documents and validates these.
struct SamplingOptions {
  double temperature;
  int64_t top_k;  // 0 is off
  double top_p, min_p;
  float presence_penalty, frequency_penalty, repetition_penalty;
  std::vector<std::pair<int32_t, float>> logit_bias;
  uint64_t seed;
  int32_t logprobs;  // -1 is off
};

constexpr int32_t kNoToken = -1;

struct Sample {
  int32_t token = kNoToken;  // stays so if the logits are not finite
  // Of the raw logits: the most likely tokens, best first, then the chosen one.
  std::vector<std::pair<int32_t, float>> logprobs;
};

// One request's sampling state. Its draws depend on its seed and history, never on the batch.
class Sampler {
 public:
  Sampler(SamplingOptions options, std::span<const int32_t> prompt);

  // Draws one token for each sampler from its one of `rows`, and adds it to that one's history.
  // A row's mask has a bit for each token that it allows, or is null.
  static std::vector<Sample> sample(const Kernels& kernels, ThreadPool& pool, Matrix logits,
                                    const std::vector<int64_t>& rows,
                                    const std::vector<Sampler*>& samplers,
                                    const std::vector<const int32_t*>& masks);

 private:
  struct Row {
    const Kernels& kernels;
    std::span<const float> logits;
    std::span<float> weights, spare;
    const int32_t* mask;
  };

  int32_t choose(const Row& row) const;
  std::span<const float> adjust(const Row& row) const;
  float cutoff(const Row& row, double total) const;
  double uniform() const;
  void report(const Row& row, Sample& sample) const;

  SamplingOptions options_;
  bool penalizes_;
  std::unordered_map<int32_t, int32_t> counts_;  // in the output; a token of the prompt alone has 0
  uint64_t drawn_ = 0;
};

}  // namespace mbuild
