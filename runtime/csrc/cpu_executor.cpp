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
    program_.push_back({bind(instruction, buffers_), std::nullopt});
  }
}

void CpuExecutor::call(Instruction instruction, const std::vector<Matrix>& matrices) {
  std::deque<Buffer> buffers(matrices.size());
  instruction.buffers.clear();
  for (size_t i = 0; i < matrices.size(); ++i) {
    buffers[i].width = matrices[i].columns;
    buffers[i].per_sample = matrices[i].rows != matrices[0].rows;
    buffers[i].matrix = matrices[i];
    instruction.buffers.push_back(static_cast<int>(i));
  }
  bind(instruction, buffers)();
}

void CpuExecutor::check(const Step& step) const {
  const auto known = [&](int32_t token) {
    return token >= kImageToken ? takes_images_ : 0 <= token && token < vocabulary_;
  };
  if (!std::ranges::all_of(step.tokens, known)) {
    throw std::invalid_argument("a token is outside the vocabulary");
  }
  const auto in_pool = [&](int32_t page) { return 0 <= page && page < cache_.pages; };
  if (!std::ranges::all_of(step.page_table, in_pool) ||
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

std::vector<Sample> CpuExecutor::sample(int logits, const std::vector<int64_t>& rows,
                                        const std::vector<Sampler*>& samplers,
                                        const std::vector<const int32_t*>& masks) {
  if (buffer(logits).columns != vocabulary_) throw std::invalid_argument("those are not logits");
  return Sampler::sample(kernels_, pool_, buffer(logits), rows, samplers, masks);
}

}  // namespace mbuild
