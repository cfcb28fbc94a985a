// A mixture of SwiGLU experts, in any weight format.
//
// Tokens are sorted by expert, so a step reads only the experts that were chosen, each once. A
// token adds its experts' outputs in the order of their numbers, whatever the batch.
#pragma once

#include "ops/arrays.h"
#include "ops/gemm/tasks.h"

namespace mbuild {
namespace {

class Experts {
 public:
  Experts(ThreadPool& pool, const Operands& in, Multiply multiply)
      : pool_(pool),
        in_(in),
        multiply_(multiply),
        x_(in.matrix(0, in.width(0))),
        logits_(in.matrix(1, in.width(1))),
        out_(in.matrix(2, x_.columns)),
        chosen_(in.attribute("chosen")),
        width_(in.attribute("expert_size")),
        routed_scale_(in.attribute("routed_scale")),
        // An expert's rows are never cut, so that its weights are read once.
        wave_rows_(min_of(x_.rows * chosen_, max_of(kWaveRows, x_.rows))) {
    in.require(0 < chosen_ && chosen_ <= experts(), "more experts are chosen than there are");
    in.require(width_ > 0 && width_ % kPanelWidth == 0 && x_.columns % kPanelWidth == 0,
               "an expert's outputs do not fill whole panels");
  }

  void run() {
    allocate(pool_, [&](Arrays& arrays) {
      choices_ = arrays.add<Choice>(x_.rows * chosen_);
      tokens_ = arrays.add<int32_t>(x_.rows * chosen_);
      first_rows_ = arrays.add<int32_t>(experts() + 1);
      segments_ = arrays.add<Segment>(experts());
      gated_ = arrays.add<float>(wave_rows_ * width_);
      results_ = arrays.add<float>(wave_rows_ * out_.columns);
    });
    for_each_row(pool_, x_, [&](int64_t token) {
      choose(logits_.row(token), choices_ + token * chosen_);
      std::memset(out_.row(token), 0, out_.columns * sizeof(float));
    });
    sort_by_expert();
    for (int64_t expert = 0; expert < experts();) expert = run_wave(expert);
  }

 private:
  // The experts that run together have at most this many rows, whose activations then stay cached.
  static constexpr int64_t kWaveRows = 256;

  struct Choice {
    int32_t expert, row;  // the row among those that are sorted by expert
    float weight;
  };

  int64_t experts() const { return logits_.columns; }

  // Lists the experts with the largest logits, by number. In a tie, the lower number wins.
  void choose(const float* logits, Choice* choices) const {
    int64_t worst = 0;
    for (int32_t expert = 0; expert < experts(); ++expert) {
      if (expert >= chosen_) {
        if (!(logits[expert] > choices[worst].weight)) continue;
        std::memmove(choices + worst, choices + worst + 1, (chosen_ - worst - 1) * sizeof(Choice));
      }
      const int64_t last = min_of(expert, chosen_ - 1);
      choices[last] = {expert, 0, logits[expert]};
      worst = 0;
      for (int64_t i = 1; i <= last; ++i) {
        if (choices[i].weight <= choices[worst].weight) worst = i;
      }
    }
    float peak = -INFINITY, total = 0;
    for (int64_t i = 0; i < chosen_; ++i) peak = fmaxf(peak, choices[i].weight);
    for (int64_t i = 0; i < chosen_; ++i) {
      total += choices[i].weight = expf(choices[i].weight - peak);
    }
    for (int64_t i = 0; i < chosen_; ++i) choices[i].weight *= routed_scale_ / total;
  }

  void sort_by_expert() {
    std::memset(first_rows_, 0, (experts() + 1) * sizeof(int32_t));
    for (int64_t i = 0; i < x_.rows * chosen_; ++i) {
      choices_[i].row = first_rows_[choices_[i].expert + 1]++;
    }
    for (int64_t e = 0; e < experts(); ++e) first_rows_[e + 1] += first_rows_[e];
    for (int64_t i = 0; i < x_.rows * chosen_; ++i) {
      choices_[i].row += first_rows_[choices_[i].expert];
      tokens_[choices_[i].row] = i / chosen_;
    }
  }

  // Runs as many experts as fit a wave, and returns the first that does not.
  int64_t run_wave(int64_t expert) {
    const int64_t first = first_rows_[expert];
    size_t count = 0;
    for (; expert < experts() && first_rows_[expert + 1] - first <= wave_rows_; ++expert) {
      if (const int64_t rows = first_rows_[expert + 1] - first_rows_[expert]) {
        segments_[count++] = {first_rows_[expert] - first, rows, expert * 2 * width_};
      }
    }
    multiply_(pool_, in_,
              {.inputs = x_.columns,
               .outputs = width_,
               .weight_outputs = experts() * 2 * width_,
               .gated = true,
               .x = {x_.data, x_.columns, tokens_ + first},
               .out = {gated_, width_},
               .segments = {segments_, count}});
    for (size_t i = 0; i < count; ++i) {
      segments_[i].first_output = segments_[i].first_output / (2 * width_) * out_.columns;
    }
    multiply_(pool_, in_.weights_from(in_.weights.size / 2),
              {.inputs = width_,
               .outputs = out_.columns,
               .weight_outputs = experts() * out_.columns,
               .gated = false,
               .x = {gated_, width_},
               .out = {results_, out_.columns},
               .segments = {segments_, count}});
    add_results(first, first_rows_[expert]);
    return expert;
  }

  void add_results(int64_t first, int64_t end) const {
    for_each_row(pool_, out_, [&](int64_t token) {
      float* sum = out_.row(token);
      for (int64_t i = 0; i < chosen_; ++i) {
        const Choice& choice = choices_[token * chosen_ + i];
        if (choice.row < first || choice.row >= end) continue;
        const float* result = results_ + (choice.row - first) * out_.columns;
        const Floats weight = splat(choice.weight);
        for (int64_t j = 0; j < out_.columns; j += kLanes) {
          store(sum + j, multiply_add(load(result + j), weight, load(sum + j)));
        }
      }
    });
  }

  ThreadPool& pool_;
  const Operands& in_;
  const Multiply multiply_;
  const Matrix x_, logits_, out_;
  const int64_t chosen_, width_;
  const float routed_scale_;
  const int64_t wave_rows_;
  Choice* choices_ = nullptr;      // [tokens][chosen]
  int32_t* tokens_ = nullptr;      // the token of each sorted row
  int32_t* first_rows_ = nullptr;  // [experts + 1]
  Segment* segments_ = nullptr;
  float *gated_ = nullptr, *results_ = nullptr;
};

template <Multiply kMultiply>
void experts(ThreadPool& pool, const Operands& in) {
  Experts(pool, in, kMultiply).run();
}

}  // namespace
}  // namespace mbuild
