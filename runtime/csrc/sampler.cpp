#include "sampler.h"

#include <algorithm>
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

double mass(std::span<const float> weights) {
  return std::accumulate(weights.begin(), weights.end(), 0.0);
}

// The smallest weight among the fewest largest ones that sum to `target`. Reorders `weights`, and
// takes linear time, since it selects instead of sorting.
float nucleus_edge(std::span<float> weights, double target) {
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
    samples[i].token = samplers[i]->choose(row);
    if (samples[i].token != kNoToken && !samples[i].logprobs.empty()) {
      samplers[i]->report(row, samples[i]);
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

// The logits after bias, penalties and the mask.
std::span<const float> Sampler::adjust(const Row& row) const {
  if (options_.logit_bias.empty() && counts_.empty() && !row.mask) return row.logits;
  std::ranges::copy(row.logits, row.spare.begin());
  for (const auto& [token, bias] : options_.logit_bias) row.spare[token] += bias;
  for (const auto& [token, count] : counts_) {
    float& logit = row.spare[token];
    logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
    if (count > 0) logit -= options_.presence_penalty + options_.frequency_penalty * count;
  }
  for (size_t first = 0; row.mask && first < row.spare.size(); first += 32) {
    const uint32_t allowed = row.mask[first / 32];
    if (allowed == UINT32_MAX) continue;
    const std::span word = row.spare.subspan(first, std::min<size_t>(32, row.spare.size() - first));
    if (allowed == 0) {
      std::ranges::fill(word, -INFINITY);
      continue;
    }
    for (size_t bit = 0; bit < word.size(); ++bit)
      word[bit] = allowed >> bit & 1 ? word[bit] : -INFINITY;
  }
  return row.spare;
}

int32_t Sampler::choose(const Row& row) const {
  const std::span<const float> logits = adjust(row);
  const float best = row.kernels.max(logits.data(), std::ssize(logits));
  if (!std::isfinite(best)) return kNoToken;
  if (options_.temperature == 0) return std::ranges::find(logits, best) - logits.begin();

  const auto scale =
      static_cast<float>(std::clamp<double>(1 / options_.temperature, FLT_MIN, FLT_MAX));
  double total =
      row.kernels.exp_sum(logits.data(), std::ssize(logits), best, scale, row.weights.data());
  if (!std::isfinite(total)) return kNoToken;
  if (const float least = cutoff(row, total); least > 0) {
    for (float& weight : row.weights) weight = weight >= least ? weight : 0;
    total = mass(row.weights);
  }

  double remaining = uniform() * total;
  int32_t token = kNoToken;
  for (int32_t i = 0; i < std::ssize(row.weights) && remaining >= 0; ++i) {
    if (row.weights[i] == 0) continue;
    token = i;
    remaining -= row.weights[i];
  }
  return token;
}

// Top-k, top-p and min-p each keep the weights from some value up, ties included. The best is 1.
float Sampler::cutoff(const Row& row, double total) const {
  const auto vocabulary = std::ssize(row.weights);
  auto least = static_cast<float>(options_.min_p);
  std::span<float> kept;
  if (options_.top_k > 0 && options_.top_k < vocabulary) {
    kept = row.spare.first(options_.top_k);
    std::ranges::partial_sort_copy(row.weights, kept, std::greater{});
    least = std::max(least, kept.back());
    total = mass(kept);
  } else if (options_.top_p < 1) {
    // The weights below this sum to less than what top-p leaves out, however many they are.
    const double negligible = (1 - options_.top_p) * total / vocabulary;
    const auto copied = std::ranges::copy_if(row.weights, row.spare.begin(), [&](float weight) {
      return weight >= std::min(negligible, 1.0);
    });
    kept = {row.spare.begin(), copied.out};
  }
  if (options_.top_p < 1) least = std::max(least, nucleus_edge(kept, options_.top_p * total));
  return least;
}

double Sampler::uniform() const {
  return (mix(mix(options_.seed) + (drawn_ + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

void Sampler::report(const Row& row, Sample& sample) const {
  const auto size = std::ssize(row.logits);
  const float best = row.kernels.max(row.logits.data(), size);
  const double log_total =
      std::log(row.kernels.exp_sum(row.logits.data(), size, best, 1, row.weights.data()));
  if (!std::isfinite(log_total)) {
    sample.token = kNoToken;
    return;
  }

  // A heap of the best so far, with the worst of them in front. Ties go to the lower id.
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
