// Runs random traffic through the scheduler, the CPU executor and the sampler, under
// AddressSanitizer and UBSan.
//
// No size is a multiple of a tile, and each weight is allocated alone, so a stray access is caught.
#include <random>

#include "check.h"
#include "cpu_executor.h"
#include "scheduler.h"

using namespace mbuild;

namespace {

constexpr int kVocabulary = 101, kHidden = 42, kMlp = 27, kHeads = 7, kHeadDim = 48, kPages = 40;
constexpr int kQkv = (kHeads + 2) * kHeadDim;
const std::vector<int32_t> kWindows{0, 21};
using Bytes = std::span<const std::byte>;
using Tokens = std::vector<int32_t>;

class Weights {
 public:
  Bytes floats(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = (1 + random_() % 100) / 100.0f;
    return keep(values);
  }

  std::vector<Bytes> panels(int outputs, int inputs, bool fp8) {
    const int count = (outputs + 15) / 16 * 16 * ((inputs + 3) / 4 * 4);
    std::vector<uint8_t> codes(count);
    std::vector<uint16_t> halves(count);
    for (uint8_t& code : codes) code = random_() & 0xaf;
    for (uint16_t& half : halves) half = 0x3e00 | (random_() & 0x80ff);
    return fp8 ? std::vector{keep(codes), floats(outputs)} : std::vector{keep(halves)};
  }

 private:
  template <class Number>
  Bytes keep(const std::vector<Number>& values) {
    const Bytes bytes = std::as_bytes(std::span(values));
    return kept_.emplace_back(bytes.begin(), bytes.end());
  }

  std::mt19937 random_;
  std::deque<std::vector<std::byte>> kept_;
};

enum Buffers {
  kResidual,
  kNormed,
  kUpdate,
  kRotary,
  kQkvs,
  kAttended,
  kGateUp,
  kGated,
  kLast,
  kLogits
};

void load_decoder(CpuExecutor& cpu, Weights& weights, bool fp8) {
  for (int width : {kHidden, kHidden, kHidden, kHeadDim, kQkv, kHeads * kHeadDim, 2 * kMlp, kMlp}) {
    cpu.add_buffer(width, false);
  }
  for (int width : {kHidden, kVocabulary}) cpu.add_buffer(width, true);
  const auto gemm = [&](int from, int to, int outputs, int inputs) {
    cpu.append(
        {fp8 ? "Fp8Gemm" : "Bf16Gemm", {from, to}, weights.panels(outputs, inputs, fp8), {}});
  };
  const auto add_and_norm = [&] {
    cpu.append({"AddRmsNorm",
                {kResidual, kUpdate, kNormed, kResidual},
                {weights.floats(kHidden)},
                {{"epsilon", 1e-5}}});
  };
  cpu.append({"Embedding", {kResidual}, weights.panels(kVocabulary, kHidden, false), {}});
  cpu.append({"RotaryTable", {kRotary}, {weights.floats(kHeadDim / 2)}, {{"amplitude", 1}}});
  cpu.append({"RmsNorm", {kResidual, kNormed}, {weights.floats(kHidden)}, {{"epsilon", 1e-5}}});
  for (int group = 0; group < std::ssize(kWindows); ++group) {
    gemm(kNormed, kQkvs, kQkv, kHidden);
    cpu.append({"BiasAdd", {kQkvs, kQkvs}, {weights.floats(kQkv)}, {}});
    cpu.append({"PagedWindowAttention",
                {kQkvs, kRotary, kAttended},
                {},
                {{"heads", kHeads},
                 {"kv_heads", 1},
                 {"window", kWindows[group]},
                 {"group", group},
                 {"slot", 0},
                 {"query_scale_beta", 0.1},
                 {"query_scale_length", 32}}});
    gemm(kAttended, kUpdate, kHidden, kHeads * kHeadDim);
    add_and_norm();
    gemm(kNormed, kGateUp, 2 * kMlp, kHidden);
    cpu.append({"SwiGlu", {kGateUp, kGated}, {}, {}});
    gemm(kGated, kUpdate, kHidden, kMlp);
    add_and_norm();
  }
  cpu.append({"GatherRows", {kNormed, kLast}, {}, {}});
  gemm(kLast, kLogits, kVocabulary, kHidden);
}

struct Request {
  Tokens prompt;
  int32_t max_length;
  SamplingOptions options;
};

std::vector<Request> random_requests() {
  std::mt19937 random;
  std::vector<Request> requests;
  Tokens shared(270);
  for (int32_t& token : shared) token = random() % kVocabulary;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Tokens prompt(shared.begin(), shared.begin() + (seed ? 1 + random() % 90 : shared.size()));
    prompt.back() = seed;
    const auto length = static_cast<int32_t>(prompt.size() + 20 + random() % 40);
    requests.push_back({prompt,
                        length,
                        {seed % 3 * 0.7,
                         int64_t(seed % 2 * 9),
                         seed % 4 ? 0.9 : 1,
                         seed % 5 * 0.01,
                         0.1f,
                         0.1f,
                         1.1f,
                         {{kVocabulary - 1, 1.0f}},
                         seed,
                         int32_t(seed % 4) - 1}});
  }
  return requests;
}

// Returns each request's output tokens. One request in four is cancelled halfway.
std::vector<Tokens> serve(CpuExecutor& cpu, Scheduler& scheduler) {
  const std::vector<Request> requests = random_requests();
  const std::vector<int32_t> mask{-1, 0, 0x5555, 0x1f};
  std::vector<Sampler> samplers;
  for (const Request& request : requests) {
    scheduler.add(std::ssize(samplers), request.prompt, request.max_length);
    samplers.emplace_back(request.options, request.prompt);
  }
  std::vector<Tokens> outputs(requests.size());
  for (Step step; !(step = scheduler.plan()).requests.empty();) {
    cpu.run(step);
    std::vector<Tokens> sampled(step.requests.size());
    for (size_t i = 0; i < sampled.size(); ++i) {
      const RequestId id = step.requests[i];
      if (step.sample_offsets[i] == step.sample_offsets[i + 1]) continue;
      const int32_t token = cpu.sample(kLogits, {step.sample_offsets[i]}, {&samplers[id]},
                                       {id % 2 ? mask.data() : nullptr})[0]
                                .token;
      CHECK(0 <= token && token < kVocabulary);
      sampled[i] = {token};
      outputs[id].push_back(token);
      if (id % 4 == 3 && outputs[id].size() == 10) scheduler.remove(id);
    }
    scheduler.commit(sampled);
    CHECK(scheduler.audit().empty());
  }
  CHECK(scheduler.stats().used_pages + scheduler.stats().waiting == 0);
  return outputs;
}

void preemption_and_batching_do_not_change_the_output(bool fp8) {
  Weights weights;
  CpuExecutor cpu("portable", 2, {kPages, 1, 1, kHeadDim, fp8, kWindows}, kVocabulary);
  load_decoder(cpu, weights, fp8);
  Scheduler solo({kPages, kWindows, 512, 1, false}), crowded({kPages, kWindows, 37, 16, true});
  CHECK(serve(cpu, solo) == serve(cpu, crowded));
  CHECK(crowded.stats().preemptions > 0);
}

}  // namespace

int main() {
  for (const bool fp8 : {false, true}) preemption_and_batching_do_not_change_the_output(fp8);
}
