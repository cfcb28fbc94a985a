// Sampling on the CPU: logit bias, penalties, grammar masks, top-k, top-p, min-p and logprobs.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels.h"

namespace mbuild {

// A request's sampling options. executors/sampling.py derives them from SamplingParams.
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
  int32_t token = kNoToken;  // it is kNoToken if the logits are not finite
  // The log-probabilities of the most likely tokens, best first, and then of the sampled token.
  // They are taken from the raw logits.
  std::vector<std::pair<int32_t, float>> logprobs;
};

// One request's sampling state. Its draws depend on its seed and history, never on the batch.
class Sampler {
 public:
  Sampler(SamplingOptions options, std::span<const int32_t> prompt);

  // Draws a token for samplers[i] from row rows[i] of the logits, and adds it to that sampler's
  // history. masks[i] has a bit set for each allowed token, or is null to allow them all.
  static std::vector<Sample> sample(const Kernels& kernels, ThreadPool& pool, Matrix logits,
                                    const std::vector<int64_t>& rows,
                                    const std::vector<Sampler*>& samplers,
                                    const std::vector<const int32_t*>& masks);

 private:
  struct Row {
    const Kernels& kernels;
    std::span<const float> logits;
    std::span<float> weights, scratch;
    const int32_t* mask;
  };

  int32_t sample_token(const Row& row) const;
  std::span<const float> process_logits(const Row& row) const;
  float min_kept_weight(const Row& row, double total) const;
  double uniform() const;
  void fill_logprobs(const Row& row, Sample& sample) const;

  SamplingOptions options_;
  bool penalizes_;
  // How often each token occurs in the output. A token that is only in the prompt has a count of 0.
  std::unordered_map<int32_t, int32_t> counts_;
  uint64_t drawn_ = 0;
};

}  // namespace mbuild
