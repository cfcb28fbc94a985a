#include "cpu_executor.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <stdexcept>

namespace mbuild {

CpuExecutor::CpuExecutor(const std::string& kernels, int threads, CacheLayout cache,
                         int32_t vocabulary)
    : kernels_(find_kernels(kernels)),
      pool_(threads),
      cache_(std::move(cache)),
      vocabulary_(vocabulary) {
  // Mapped and not touched, so that the pool costs memory only as far as it is used.
  void* memory = mmap(nullptr, cache_bytes(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, cache_bytes(), MADV_HUGEPAGE);
  cache_memory_ = static_cast<std::byte*>(memory);
}

CpuExecutor::~CpuExecutor() { munmap(cache_memory_, cache_bytes()); }

void CpuExecutor::add_buffer(int64_t width, bool per_sample) {
  if (width < 1) throw std::invalid_argument("a buffer needs a positive width");
  Buffer& buffer = buffers_.emplace_back();
  buffer.width = width;
  buffer.per_sample = per_sample;
}

void CpuExecutor::append(const Instruction& instruction) {
  if (instruction.op == "Yield") {
    program_.push_back({[] {}, instruction.buffers.at(0)});
  } else {
    program_.push_back({bind(instruction), std::nullopt});
  }
}

void CpuExecutor::check(const Step& step) const {
  const auto all_below = [](const std::vector<int32_t>& values, int32_t limit) {
    return std::ranges::all_of(values, [&](int32_t value) { return 0 <= value && value < limit; });
  };
  if (!all_below(step.tokens, vocabulary_)) {
    throw std::invalid_argument("a token is outside the vocabulary");
  }
  if (!all_below(step.page_table, cache_.pages) ||
      step.table_offsets.size() != step.requests.size() * cache_.windows.size()) {
    throw std::invalid_argument("the step was planned for another page pool");
  }
}

std::optional<int> CpuExecutor::run(Step step) {
  check(step);
  step_ = std::move(step);
  for (Buffer& buffer : buffers_) {
    const int64_t rows = std::ssize(buffer.per_sample ? step_.sample_rows : step_.tokens);
    void* memory = buffer.memory.reserve(rows * buffer.width * sizeof(float));
    buffer.matrix = {static_cast<float*>(memory), rows, buffer.width};
  }
  next_ = 0;
  return resume();
}

std::optional<int> CpuExecutor::resume() {
  while (next_ < program_.size()) {
    const Action& action = program_[next_++];
    action.kernel();
    if (action.yields) return action.yields;
  }
  return std::nullopt;
}

Matrix CpuExecutor::buffer(int number) { return buffers_.at(number).matrix; }

std::vector<Sample> CpuExecutor::sample(int logits, const std::vector<Sampler*>& samplers,
                                        const std::vector<const int32_t*>& masks) {
  if (buffer(logits).columns != vocabulary_) throw std::invalid_argument("those are not logits");
  return Sampler::sample(kernels_, pool_, buffer(logits), samplers, masks);
}

}  // namespace mbuild
