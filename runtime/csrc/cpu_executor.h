#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels.h"
#include "sampler.h"
#include "step.h"

namespace mbuild {

// The size of the KV cache. `KvCache` in operands.h describes its memory.
struct CacheLayout {
  int32_t pages, layers, kv_heads, head_dim;
  bool fp8;                      // or else BF16
  std::vector<int32_t> windows;  // one per group
  bool latent = false;

  int64_t layer_bytes() const {
    return int64_t{latent ? 1 : 2} * kv_heads * kPageTokens * head_dim * (fp8 ? 1 : 2);
  }
  int64_t page_bytes() const { return layers * layer_bytes(); }
};

// One plugin node. Its activations are buffer numbers, inputs first, in the schema's order.
struct Instruction {
  std::string op;
  std::vector<int> buffers;
  std::vector<std::span<const std::byte>> weights;  // must outlive the executor
  std::map<std::string, double> attributes;
};

// Runs a program on the CPU kernels. It knows ops, not models, and is used from one thread.
class CpuExecutor {
 public:
  CpuExecutor(const std::string& kernels, int threads, CacheLayout cache, int32_t vocabulary);
  CpuExecutor(const CpuExecutor&) = delete;
  CpuExecutor& operator=(const CpuExecutor&) = delete;
  ~CpuExecutor();

  // Buffers are numbered from 0. One has a row for each of a step's tokens, or for each sample.
  void add_buffer(int64_t width, bool per_sample);

  // Throws std::invalid_argument if the instruction does not fit its buffers, weights or the cache.
  // The op "Yield" stops the program so that the caller can read or change its first buffer.
  void append(const Instruction& instruction);

  // Both run until the program ends or reaches a "Yield", whose buffer they then return.
  std::optional<int> run(Step step);
  std::optional<int> resume();

  // Runs one instruction at once on the caller's matrices, as the image encoder does.
  void call(Instruction instruction, const std::vector<Matrix>& matrices);

  // Returns a buffer, which stays valid until the next run().
  Matrix buffer(int number);

  // Returns the most threads that a loop has had work for since the last call.
  int64_t take_most_tasks() { return pool_.take_most_tasks(); }

  std::vector<Sample> sample(int logits, const std::vector<int64_t>& rows,
                             const std::vector<Sampler*>& samplers,
                             const std::vector<const int32_t*>& masks);

 private:
  struct Buffer {
    Activation activation;
    Scratch memory;
  };

  // An instruction whose op and operands have been looked up.
  struct BoundInstruction {
    const Op* op = nullptr;  // null for "Yield"
    Instruction source;      // owns the attributes' names
    std::vector<const Activation*> activations;
    std::vector<WeightBytes> weights;
    std::vector<Attribute> attributes;
  };

  void bind(BoundInstruction& bound) const;
  void execute(const BoundInstruction& bound, const StepContext* context);
  void execute_once(const Instruction& instruction, const std::vector<Activation>& activations,
                    const StepContext* context);
  void check(const Step& step) const;
  size_t cache_bytes() const { return cache_.pages * cache_.page_bytes(); }

  const Kernels& kernels_;
  ThreadPool pool_;
  CacheLayout cache_;
  StepContext context_;
  bool takes_images_ = false;
  // Both are deques, so that pointers into their elements stay valid as they grow.
  std::deque<Buffer> buffers_;
  std::deque<BoundInstruction> program_;
  Step step_;
  size_t next_ = SIZE_MAX;
};

}  // namespace mbuild
