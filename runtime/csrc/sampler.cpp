#include "sampler.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace mbuild {
namespace {

// SplitMix64's finalizer.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The vocabulary is walked in blocks, since most blocks hold no token that can be drawn.
constexpr size_t kBlock = 128;

std::span<const float> block_at(std::span<const float> weights, size_t first) {
  return weights.subspan(first, std::min(kBlock, weights.size() - first));
}

// Sums the weights that are at least `min_weight`. A weight is an unnormalized probability.
// Separate sums let the compiler vectorize it.
double mass(std::span<const float> weights, float min_weight = 0) {
  std::array<double, 8> sums{};
  size_t i = 0;
  for (; i + sums.size() <= weights.size(); i += sums.size()) {
    for (size_t j = 0; j < sums.size(); ++j)
      sums[j] += weights[i + j] >= min_weight ? weights[i + j] : 0;
  }
  for (; i < weights.size(); ++i) sums[0] += weights[i] >= min_weight ? weights[i] : 0;
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Copies the weights that are at least `min_weight` into `to`, and returns the filled part.
std::span<float> copy_at_least(const Kernels& kernels, std::span<const float> weights,
                               float min_weight, std::span<float> to) {
  size_t count = 0;
  for (size_t first = 0; first < weights.size(); first += kBlock) {
    const std::span block = block_at(weights, first);
    if (kernels.max(block.data(), std::ssize(block)) < min_weight) continue;
    for (const float weight : block) {
      to[count] = weight;
      count += weight >= min_weight;
    }
  }
  return to.first(count);
}

// Returns the token at `fraction` of the cumulative weight, ignoring weights below `min_weight`.
int32_t draw(const Kernels& kernels, std::span<const float> weights, float min_weight,
             double fraction, std::span<float> block_masses) {
  const size_t blocks = (weights.size() + kBlock - 1) / kBlock;
  for (size_t i = 0; i < blocks; ++i) {
    const std::span block = block_at(weights, i * kBlock);
    block_masses[i] =
        kernels.max(block.data(), std::ssize(block)) < min_weight ? 0 : mass(block, min_weight);
  }
  double remaining = fraction * mass(block_masses.first(blocks));
  // Rounding may leave a remainder at the end, which goes to the last token that can be drawn.
  const auto walk = [&](std::span<const float> among, float from) {
    size_t found = 0;
    for (size_t i = 0; i < among.size(); ++i) {
      if (among[i] == 0 || among[i] < from) continue;
      found = i;
      if (remaining < among[i]) break;
      remaining -= among[i];
    }
    return found;
  };
  const size_t first = walk(block_masses.first(blocks), 0) * kBlock;
  return static_cast<int32_t>(first + walk(block_at(weights, first), min_weight));
}

// Returns the smallest weight that top-p keeps, when the kept weights must sum to `target`.
// It reorders `weights`, and takes linear time because it selects instead of sorting.
float top_p_threshold(std::span<float> weights, double target) {
  while (weights.size() > 1) {
    const size_t half = weights.size() / 2;
    std::nth_element(weights.begin(), weights.begin() + half, weights.end(), std::greater{});
    const double upper = mass(weights.first(half));
    if (upper >= target) {
      weights = weights.first(half);
    } else {
      target -= upper;
      weights = weights.subspan(half);
    }
  }
  return weights[0];
}

}  // namespace

Sampler::Sampler(SamplingOptions options, std::span<const int32_t> prompt)
    : options_(std::move(options)),
      penalizes_(options_.presence_penalty != 0 || options_.frequency_penalty != 0 ||
                 options_.repetition_penalty != 1) {
  if (options_.repetition_penalty != 1) {
    for (const int32_t token : prompt) counts_.try_emplace(token, 0);
  }
}

std::vector<Sample> Sampler::sample(const Kernels& kernels, ThreadPool& pool, Matrix logits,
                                    const std::vector<int64_t>& rows,
                                    const std::vector<Sampler*>& samplers,
                                    const std::vector<const int32_t*>& masks) {
  if (samplers.size() != rows.size() || masks.size() != rows.size() ||
      !std::ranges::all_of(rows, [&](int64_t row) { return 0 <= row && row < logits.rows; })) {
    throw std::invalid_argument("each row needs a sampler and a mask");
  }
  const size_t vocabulary = logits.columns;
  std::vector<Sample> samples(samplers.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    samples[i].logprobs.resize(std::min<int64_t>(samplers[i]->options_.logprobs, vocabulary) + 1);
  }
  pool.reserve_thread_scratch(2 * vocabulary * sizeof(float));
  pool.parallel_for(std::ssize(rows), [&](int64_t i, int thread) {
    float* scratch = static_cast<float*>(pool.thread_scratch(thread));
    const Row row{kernels,
                  {logits.row(rows[i]), vocabulary},
                  {scratch, vocabulary},
                  {scratch + vocabulary, vocabulary},
                  masks[i]};
    samples[i].token = samplers[i]->sample_token(row);
    if (samples[i].token != kNoToken && !samples[i].logprobs.empty()) {
      samplers[i]->fill_logprobs(row, samples[i]);
    }
  });
  for (size_t i = 0; i < samples.size(); ++i) {
    ++samplers[i]->drawn_;
    if (samplers[i]->penalizes_ && samples[i].token != kNoToken) {
      ++samplers[i]->counts_[samples[i].token];
    }
  }
  return samples;
}

// Returns the logits after bias, penalties and the mask.
std::span<const float> Sampler::process_logits(const Row& row) const {
  if (options_.logit_bias.empty() && counts_.empty() && !row.mask) return row.logits;
  std::ranges::copy(row.logits, row.scratch.begin());
  for (const auto& [token, bias] : options_.logit_bias) row.scratch[token] += bias;
  for (const auto& [token, count] : counts_) {
    float& logit = row.scratch[token];
    logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
    if (count > 0) logit -= options_.presence_penalty + options_.frequency_penalty * count;
  }
  for (size_t first = 0; row.mask && first < row.scratch.size(); first += 32) {
    const uint32_t allowed = row.mask[first / 32];
    if (allowed == UINT32_MAX) continue;
    const std::span word =
        row.scratch.subspan(first, std::min<size_t>(32, row.scratch.size() - first));
    if (allowed == 0) {
      std::ranges::fill(word, -INFINITY);
      continue;
    }
    for (size_t bit = 0; bit < word.size(); ++bit)
      word[bit] = allowed >> bit & 1 ? word[bit] : -INFINITY;
  }
  return row.scratch;
}

int32_t Sampler::sample_token(const Row& row) const {
  const std::span<const float> logits = process_logits(row);
  const float best = row.kernels.max(logits.data(), std::ssize(logits));
  if (!std::isfinite(best)) return kNoToken;
  if (options_.temperature == 0) return std::ranges::find(logits, best) - logits.begin();

  const auto scale =
      static_cast<float>(std::clamp<double>(1 / options_.temperature, FLT_MIN, FLT_MAX));
  const double total =
      row.kernels.exp_sum(logits.data(), std::ssize(logits), best, scale, row.weights.data());
  if (!std::isfinite(total)) return kNoToken;
  return draw(row.kernels, row.weights, min_kept_weight(row, total), uniform(), row.scratch);
}

// Top-k, top-p and min-p each keep the weights at or above a threshold. This returns the highest of
// the three thresholds. The most likely token's weight is 1.
float Sampler::min_kept_weight(const Row& row, double total) const {
  const auto vocabulary = std::ssize(row.weights);
  auto min_weight = static_cast<float>(options_.min_p);
  std::span<float> kept;
  if (options_.top_k > 0 && options_.top_k < vocabulary) {
    kept = row.scratch.first(options_.top_k);
    std::ranges::partial_sort_copy(row.weights, kept, std::greater{});
    min_weight = std::max(min_weight, kept.back());
    total = mass(kept);
  } else if (options_.top_p < 1) {
    // The weights below this sum to less than what top-p leaves out, however many they are.
    const double negligible = (1 - options_.top_p) * total / vocabulary;
    kept = copy_at_least(row.kernels, row.weights, std::min(negligible, 1.0), row.scratch);
  }
  if (options_.top_p < 1)
    min_weight = std::max(min_weight, top_p_threshold(kept, options_.top_p * total));
  return min_weight;
}

double Sampler::uniform() const {
  return (mix(mix(options_.seed) + (drawn_ + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

void Sampler::fill_logprobs(const Row& row, Sample& sample) const {
  const auto size = std::ssize(row.logits);
  const float best = row.kernels.max(row.logits.data(), size);
  const double log_total =
      std::log(row.kernels.exp_sum(row.logits.data(), size, best, 1, row.weights.data()));
  if (!std::isfinite(log_total)) {
    sample.token = kNoToken;
    return;
  }

  // `top` is a heap of the best tokens so far, with the worst in front. Ties go to the lower id.
  const std::span top = std::span(sample.logprobs).first(sample.logprobs.size() - 1);
  const auto better = [](const auto& a, const auto& b) {
    return a.second != b.second ? a.second > b.second : a.first < b.first;
  };
  for (int32_t i = 0; i < std::ssize(top); ++i) top[i] = {i, row.logits[i]};
  std::ranges::make_heap(top, better);
  for (auto i = static_cast<int32_t>(top.size()); i < size && !top.empty(); ++i) {
    if (row.logits[i] <= top.front().second) continue;
    std::ranges::pop_heap(top, better);
    top.back() = {i, row.logits[i]};
    std::ranges::push_heap(top, better);
  }
  std::ranges::sort_heap(top, better);

  sample.logprobs.back() = {sample.token, row.logits[sample.token]};
  for (auto& [token, value] : sample.logprobs) value = static_cast<float>(value - best - log_total);
}

}  // namespace mbuild
