// The Python bindings of mbuild_runtime._core. _core.pyi has their type annotations.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <numeric>

#include "cpu_executor.h"
#include "scheduler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace mbuild;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Mask = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Ints = std::vector<int32_t>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

// Keeps the weights' arrays alive for as long as the program points into them.
struct OwningExecutor : CpuExecutor {
  using CpuExecutor::CpuExecutor;
  std::vector<Bytes> arrays;
};

std::vector<std::span<const std::byte>> spans_of(const std::vector<Bytes>& arrays) {
  std::vector<std::span<const std::byte>> spans;
  for (const Bytes& array : arrays)
    spans.push_back(std::as_bytes(std::span(array.data(), array.size())));
  return spans;
}

struct StepArray {
  const char* name;
  Ints Step::* member;
  bool as_numpy = false;  // a long array is viewed in place instead of being copied into a list
};

// Maps the names in mbuild_plugins/step_inputs.py to Step's members. Each entry becomes an
// attribute of the Python class and an argument of its constructor.
constexpr std::array kStepArrays{
    StepArray{"sequence_offsets", &Step::sequence_offsets},
    StepArray{"tokens", &Step::tokens},
    StepArray{"positions", &Step::positions},
    StepArray{"table_offsets", &Step::table_offsets},
    StepArray{"page_table", &Step::page_table, true},
    StepArray{"sample_rows", &Step::sample_rows},
};

// Builds a step that an executor can run. It has no request ids, so it cannot be committed.
Step step_from_arrays(const nb::args& args, const nb::kwargs& kwargs) {
  Step step;
  for (size_t i = 0; i < kStepArrays.size(); ++i) {
    const StepArray& array = kStepArrays[i];
    if (i < args.size()) {
      step.*array.member = nb::cast<Ints>(args[i]);
    } else if (kwargs.contains(array.name)) {
      step.*array.member = nb::cast<Ints>(kwargs[array.name]);
    } else {
      throw std::invalid_argument(std::string("a step needs the array ") + array.name);
    }
  }
  if (args.size() + kwargs.size() > kStepArrays.size()) {
    throw std::invalid_argument("a step was given an unknown or repeated array");
  }
  step.requests.resize(step.sequence_offsets.size() - 1);
  return step;
}

void bind_step(nb::module_& m) {
  nb::class_<Step> step(m, "Step");
  for (const StepArray& array : kStepArrays) {
    if (array.as_numpy) {
      step.def_prop_ro(array.name, [member = array.member](const Step& self) {
        return nb::ndarray<nb::numpy, const int32_t>((self.*member).data(),
                                                     {(self.*member).size()});
      });
    } else {
      step.def_ro(array.name, array.member);
    }
  }
  step.def("__init__", [](Step* self, nb::args args,
                          nb::kwargs kwargs) { new (self) Step(step_from_arrays(args, kwargs)); })
      .def("sample_spans",
           [](const Step& self) {
             nb::dict spans;
             for (size_t i = 0; i + 1 < self.sample_offsets.size(); ++i) {
               const int32_t start = self.sample_offsets[i], end = self.sample_offsets[i + 1];
               if (end > start) spans[nb::int_(self.requests[i])] = nb::make_tuple(start, end);
             }
             return spans;
           })
      .def_prop_ro("scored_spans",
                   [](const Step& self) {
                     nb::list spans;
                     for (const ScoredSpan& span : self.scored_spans) {
                       spans.append(nb::make_tuple(span.request, span.first_position, span.count));
                     }
                     return spans;
                   })
      .def_ro("requests", &Step::requests)
      .def_ro("image_rows", &Step::image_rows)
      .def_ro("sample_offsets", &Step::sample_offsets)
      .def_ro("draft_counts", &Step::draft_counts);
}

void bind_scheduler(nb::module_& m) {
  m.def("pages_needed",
        [](const Ints& windows, int64_t tokens) { return pages_needed(windows, tokens); });

  nb::class_<Scheduler>(m, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* self, int32_t pages, Ints windows, int64_t max_batch_tokens,
             int64_t max_sequences, bool prefix_cache) {
            new (self) Scheduler(
                {pages, std::move(windows), max_batch_tokens, max_sequences, prefix_cache});
          },
          "pages"_a, "windows"_a, "max_batch_tokens"_a, "max_sequences"_a, "prefix_cache"_a)
      .def(
          "add",
          [](Scheduler& self, RequestId id, Ints prompt, int32_t max_length,
             std::pair<int32_t, int32_t> scored, std::optional<CacheSalt> salt) {
            self.add(id, std::move(prompt), max_length, {scored.first, scored.second}, salt);
          },
          "request"_a, "prompt"_a, "max_length"_a, "scored"_a = std::pair(0, 0),
          "salt"_a = nb::none())
      .def("limit_logit_rows", &Scheduler::limit_logit_rows)
      .def("remove", &Scheduler::remove)
      .def("propose", &Scheduler::propose)
      .def("set_paused", &Scheduler::set_paused)
      .def("running", &Scheduler::running)
      .def("confirm", &Scheduler::confirm)
      .def("draft_next", &Scheduler::draft_next)
      .def("plan", &Scheduler::plan)
      .def("commit",
           [](Scheduler& self, const nb::list& tokens) {
             // The lists are reused between steps, because allocating one for each sequence
             // costs a fifth of the scheduler's time.
             thread_local std::vector<Ints> lists;
             lists.resize(tokens.size());
             for (size_t i = 0; i < lists.size(); ++i) {
               lists[i].clear();
               for (const nb::handle token : nb::cast<nb::list>(tokens[i]))
                 lists[i].push_back(nb::cast<int32_t>(token));
             }
             self.commit(lists);
           })
      .def("cached_tokens", &Scheduler::cached_tokens)
      .def("audit", &Scheduler::audit)
      .def("stats", [](const Scheduler& self) {
        const SchedulerStats stats = self.stats();
        return std::map<std::string, int64_t>{
            {"waiting", stats.waiting},         {"running", stats.running},
            {"total_pages", stats.total_pages}, {"used_pages", stats.used_pages},
            {"peak_pages", stats.peak_pages},   {"preemptions", stats.preemptions}};
      });
}

void bind_sampler(nb::module_& m) {
  m.attr("NO_TOKEN") = kNoToken;

  nb::class_<Sample>(m, "Sample")
      .def_ro("token", &Sample::token)
      .def_ro("logprobs", &Sample::logprobs);

  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, const Ints& prompt, double temperature, int64_t top_k, double top_p,
             double min_p, float presence, float frequency, float repetition,
             std::vector<std::pair<int32_t, float>> bias, uint64_t seed, int32_t logprobs) {
            new (self) Sampler({temperature, top_k, top_p, min_p, presence, frequency, repetition,
                                std::move(bias), seed, logprobs},
                               prompt);
          },
          "prompt"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "presence_penalty"_a,
          "frequency_penalty"_a, "repetition_penalty"_a, "logit_bias"_a, "seed"_a, "logprobs"_a);
}

void bind_executor(nb::module_& m) {
  m.def("available_kernels", &available_kernels);

  nb::class_<OwningExecutor>(m, "CpuExecutor")
      .def(
          "__init__",
          [](OwningExecutor* self, const std::string& kernels, int threads, int32_t pages,
             int32_t layers, int32_t kv_heads, int32_t head_dim, bool fp8, Ints windows,
             int32_t vocabulary, bool latent) {
            new (self) OwningExecutor(
                kernels, threads,
                {pages, layers, kv_heads, head_dim, fp8, std::move(windows), latent}, vocabulary);
          },
          "kernels"_a, "threads"_a, "pages"_a, "layers"_a, "kv_heads"_a, "head_dim"_a, "fp8"_a,
          "windows"_a, "vocabulary"_a, "latent"_a = false)
      .def("take_most_tasks", &OwningExecutor::take_most_tasks)
      .def("add_buffer", &OwningExecutor::add_buffer)
      .def("append",
           [](OwningExecutor& self, std::string op, std::vector<int> buffers,
              const std::vector<Bytes>& weights, std::map<std::string, double> attributes) {
             self.arrays.insert(self.arrays.end(), weights.begin(), weights.end());
             self.append(
                 {std::move(op), std::move(buffers), spans_of(weights), std::move(attributes)});
           })
      .def("call",
           [](OwningExecutor& self, std::string op, const std::vector<Rows>& arrays,
              const std::vector<Bytes>& weights, std::map<std::string, double> attributes) {
             std::vector<Matrix> matrices;
             for (const Rows& array : arrays) {
               matrices.push_back({array.data(), int64_t(array.shape(0)), int64_t(array.shape(1))});
             }
             nb::gil_scoped_release release;
             self.call({std::move(op), {}, spans_of(weights), std::move(attributes)}, matrices);
           })
      .def("run", &OwningExecutor::run, ReleaseGil())
      .def("resume", &OwningExecutor::resume, ReleaseGil())
      .def(
          "sample",
          [](OwningExecutor& self, int logits, const std::vector<Sampler*>& samplers,
             const std::vector<std::optional<Mask>>& masks,
             std::optional<std::vector<int64_t>> rows) {
            if (!rows) {
              rows.emplace(self.buffer(logits).rows);
              std::iota(rows->begin(), rows->end(), 0);
            }
            std::vector<const int32_t*> words;
            for (const std::optional<Mask>& mask : masks) {
              if (mask && int64_t(mask->size()) * 32 < self.buffer(logits).columns) {
                throw std::invalid_argument("a mask is shorter than the vocabulary");
              }
              words.push_back(mask ? mask->data() : nullptr);
            }
            nb::gil_scoped_release release;
            return self.sample(logits, *rows, samplers, words);
          },
          "logits"_a, "samplers"_a, "masks"_a, "rows"_a = nb::none())
      .def(
          "buffer",
          [](OwningExecutor& self, int number) {
            const Matrix matrix = self.buffer(number);
            return nb::ndarray<nb::numpy, float>(matrix.data,
                                                 {size_t(matrix.rows), size_t(matrix.columns)});
          },
          nb::rv_policy::reference_internal);
}

}  // namespace

NB_MODULE(_core, m) {
  // An engine that is still open at exit would otherwise be reported as a leak.
  nb::set_leak_warnings(false);
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_KEY_DIM") = kMaxKeyDim;
  m.attr("IMAGE_TOKEN") = kImageToken;
  bind_step(m);
  bind_scheduler(m);
  bind_sampler(m);
  bind_executor(m);
}
