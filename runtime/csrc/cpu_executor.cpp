#include "cpu_executor.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <stdexcept>

namespace mbuild {

CpuExecutor::CpuExecutor(const std::string& kernels, int threads, CacheLayout cache,
                         int32_t vocabulary)
    : kernels_(find_kernels(kernels)), pool_(threads), cache_(std::move(cache)) {
  // The pool is mapped but not touched, so that it costs memory only as far as it is used.
  void* memory = mmap(nullptr, cache_bytes(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, cache_bytes(), MADV_HUGEPAGE);
  context_.vocabulary = vocabulary;
  context_.cache = {.memory = static_cast<std::byte*>(memory),
                    .groups = static_cast<int32_t>(cache_.windows.size()),
                    .layers = cache_.layers,
                    .kv_heads = cache_.kv_heads,
                    .head_dim = cache_.head_dim,
                    .fp8 = cache_.fp8,
                    .latent = cache_.latent,
                    .windows = cache_.windows.data(),
                    .layer_bytes = cache_.layer_bytes()};
}

CpuExecutor::~CpuExecutor() { munmap(context_.cache.memory, cache_bytes()); }

void CpuExecutor::add_buffer(int64_t width, bool per_sample) {
  if (width < 1) throw std::invalid_argument("a buffer needs a positive width");
  buffers_.emplace_back().activation = {{nullptr, 0, width}, per_sample};
}

void CpuExecutor::append(const Instruction& instruction) {
  // Running the instruction on buffers with no rows checks its operands.
  std::vector<Activation> empty;
  for (const int number : instruction.buffers) {
    if (size_t(number) >= buffers_.size()) {
      throw std::invalid_argument(instruction.op + ": a buffer is missing");
    }
    empty.push_back(buffers_[number].activation);
    empty.back().matrix.rows = 0;
  }
  if (instruction.op != "Yield") {
    execute_once(instruction, empty, &context_);
  } else if (instruction.buffers.empty()) {
    throw std::invalid_argument("Yield: a buffer is missing");
  }

  BoundInstruction& bound = program_.emplace_back();
  bound.source = instruction;
  for (const int number : instruction.buffers) {
    bound.activations.push_back(&buffers_[number].activation);
  }
  if (instruction.op != "Yield") bind(bound);
  takes_images_ |= instruction.op.ends_with("EmbeddingWithImages");
}

void CpuExecutor::call(Instruction instruction, const std::vector<Matrix>& matrices) {
  std::vector<Activation> activations;
  for (const Matrix& matrix : matrices) {
    activations.push_back({matrix, matrix.rows != matrices[0].rows});
  }
  execute_once(instruction, activations, nullptr);
}

void CpuExecutor::bind(BoundInstruction& bound) const {
  bound.op = &find_op(kernels_, bound.source.op);
  for (const auto& bytes : bound.source.weights) {
    bound.weights.push_back({bytes.data(), bytes.size()});
  }
  for (const auto& [name, value] : bound.source.attributes) {
    bound.attributes.push_back({name.c_str(), value});
  }
}

void CpuExecutor::execute(const BoundInstruction& bound, const StepContext* context) {
  bound.op->run(pool_, {.op = bound.op->name,
                        .activations = {bound.activations.data(), bound.activations.size()},
                        .weights = {bound.weights.data(), bound.weights.size()},
                        .attributes = {bound.attributes.data(), bound.attributes.size()},
                        .context = context});
}

void CpuExecutor::execute_once(const Instruction& instruction,
                               const std::vector<Activation>& activations,
                               const StepContext* context) {
  BoundInstruction bound;
  bound.source = instruction;
  for (const Activation& activation : activations) bound.activations.push_back(&activation);
  bind(bound);
  execute(bound, context);
}

void CpuExecutor::check(const Step& step) const {
  const auto known = [&](int32_t token) {
    return token >= kImageToken ? takes_images_ : 0 <= token && token < context_.vocabulary;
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
  context_.sequences = static_cast<int>(step_.requests.size());
  context_.tokens = step_.tokens.data();
  context_.positions = step_.positions.data();
  context_.sample_rows = step_.sample_rows.data();
  context_.sequence_offsets = step_.sequence_offsets.data();
  context_.table_offsets = step_.table_offsets.data();
  context_.page_table = step_.page_table.data();
  for (auto& [activation, memory] : buffers_) {
    Matrix& matrix = activation.matrix;
    matrix.rows = std::ssize(activation.per_sample ? step_.sample_rows : step_.tokens);
    matrix.data = static_cast<float*>(memory.reserve(matrix.rows * matrix.columns * sizeof(float)));
  }
  next_ = 0;
  return resume();
}

std::optional<int> CpuExecutor::resume() {
  while (next_ < program_.size()) {
    const BoundInstruction& bound = program_[next_++];
    if (!bound.op) return bound.source.buffers[0];
    execute(bound, &context_);
  }
  return std::nullopt;
}

Matrix CpuExecutor::buffer(int number) { return buffers_.at(number).activation.matrix; }

std::vector<Sample> CpuExecutor::sample(int logits, const std::vector<int64_t>& rows,
                                        const std::vector<Sampler*>& samplers,
                                        const std::vector<const int32_t*>& masks) {
  if (buffer(logits).columns != context_.vocabulary) {
    throw std::invalid_argument("the buffer to sample is not as wide as the vocabulary");
  }
  return Sampler::sample(kernels_, pool_, buffer(logits), rows, samplers, masks);
}

}  // namespace mbuild
