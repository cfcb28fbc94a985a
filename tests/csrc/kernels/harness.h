// Calls one op of one instruction set, and compares its results.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <string>

#include "kernels.h"
#include "numbers.h"

using Tensor = std::vector<uint8_t>;

inline Tensor tensor_of(const Table& table) {
  Tensor bytes(table.values.size() * sizeof(float));
  std::memcpy(bytes.data(), table[0], bytes.size());
  return bytes;
}

// An op with its weights and attributes.
struct Call {
  std::string op;
  std::vector<Tensor> weights = {};
  std::vector<mbuild::Attribute> attributes = {};
};

class Harness {
 public:
  explicit Harness(const std::string& name)
      : kernels(mbuild::find_kernels(name)),
        rounds_to_bf16(name.starts_with("amx") || name.find("bf16") != name.npos) {}

  // Each call has a new pool, whose scratch memory is then no larger than the op asked for.
  void run(const Call& call, std::initializer_list<const Table*> tables, int threads = 1,
           const mbuild::StepContext* context = nullptr) {
    mbuild::Activation activations[4];
    const mbuild::Activation* pointers[4];
    size_t count = 0;
    for (const Table* table : tables) {
      activations[count] = {{const_cast<float*>((*table)[0]), table->rows, table->columns},
                            table->rows != (*tables.begin())->rows};
      pointers[count] = activations + count;
      ++count;
    }
    mbuild::WeightBytes weights[8];
    for (size_t i = 0; i < call.weights.size(); ++i) {
      weights[i] = {call.weights[i].data(), call.weights[i].size()};
    }
    op_ = mbuild::find_op(kernels, call.op).name;
    ops_run_ += "<" + call.op + ">";
    mbuild::ThreadPool pool(threads);
    mbuild::find_op(kernels, call.op)
        .run(pool, {op_,
                    {pointers, count},
                    {weights, call.weights.size()},
                    {call.attributes.data(), call.attributes.size()},
                    context});
  }

  void expect_near(double ours, double expected, double tolerance) const {
    if (std::fabs(ours - expected) <= tolerance) return;
    std::fprintf(stderr, "%s, %s: %.9g is not within %.3g of %.9g\n", kernels.name, op_, ours,
                 tolerance, expected);
    std::abort();
  }

  void expect(bool condition, const char* problem) const {
    if (condition) return;
    std::fprintf(stderr, "%s, %s: %s\n", kernels.name, op_, problem);
    std::abort();
  }

  void expect_every_op_was_run() {
    for (const mbuild::List<mbuild::Op>& ops : {kernels.ops, *kernels.integer_ops}) {
      for (size_t i = 0; i < ops.size; ++i) {
        op_ = ops.items[i].name;
        expect(ops_run_.find(std::string("<") + op_ + ">") != ops_run_.npos,
               "tests/csrc/kernels has no test of this op");
      }
    }
  }

  const mbuild::Kernels& kernels;
  const bool rounds_to_bf16;  // its multiplier takes BF16 activations

 private:
  const char* op_ = "";
  std::string ops_run_;
};
