// mbuild_runtime._core. Its types are in _core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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

void bind_scheduler(nb::module_& m) {
  m.def("pages_needed",
        [](const Ints& windows, int64_t tokens) { return pages_needed(windows, tokens); });

  nb::class_<Step>(m, "Step")
      // As another rank needs it: with no request's name.
      .def("__init__",
           [](Step* self, Ints sequence_offsets, Ints tokens, Ints positions, Ints table_offsets,
              Ints page_table, Ints sample_rows) {
             new (self) Step;
             self->requests.resize(sequence_offsets.size() - 1);
             self->sequence_offsets = std::move(sequence_offsets);
             self->tokens = std::move(tokens);
             self->positions = std::move(positions);
             self->table_offsets = std::move(table_offsets);
             self->page_table = std::move(page_table);
             self->sample_rows = std::move(sample_rows);
           })
      .def("sample_spans",
           [](const Step& self) {
             nb::dict spans;
             for (size_t i = 0; i + 1 < self.sample_offsets.size(); ++i) {
               const int32_t start = self.sample_offsets[i], end = self.sample_offsets[i + 1];
               if (end > start) spans[nb::int_(self.requests[i])] = nb::make_tuple(start, end);
             }
             return spans;
           })
      .def_ro("requests", &Step::requests)
      .def_ro("sequence_offsets", &Step::sequence_offsets)
      .def_ro("tokens", &Step::tokens)
      .def_ro("positions", &Step::positions)
      .def_ro("image_rows", &Step::image_rows)
      .def_ro("table_offsets", &Step::table_offsets)
      .def_prop_ro("page_table",
                   [](const Step& self) {
                     return nb::ndarray<nb::numpy, const int32_t>(self.page_table.data(),
                                                                  {self.page_table.size()});
                   })
      .def_ro("sample_rows", &Step::sample_rows)
      .def_ro("sample_offsets", &Step::sample_offsets);

  nb::class_<Scheduler>(m, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* self, int32_t pages, Ints windows, int64_t max_batch_tokens,
             int64_t max_sequences, bool prefix_cache) {
            new (self) Scheduler(
                {pages, std::move(windows), max_batch_tokens, max_sequences, prefix_cache});
          },
          "pages"_a, "windows"_a, "max_batch_tokens"_a, "max_sequences"_a, "prefix_cache"_a)
      .def("add", &Scheduler::add)
      .def("remove", &Scheduler::remove)
      .def("propose", &Scheduler::propose)
      .def("confirm", &Scheduler::confirm)
      .def("guess_next", &Scheduler::guess_next)
      .def("plan", &Scheduler::plan)
      .def("commit",
           [](Scheduler& self, const nb::list& tokens) {
             // Kept between steps: allocating a list for each sequence was a fifth of the
             // scheduler's time.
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
             int32_t vocabulary) {
            new (self) OwningExecutor(kernels, threads,
                                      {pages, layers, kv_heads, head_dim, fp8, std::move(windows)},
                                      vocabulary);
          },
          "kernels"_a, "threads"_a, "pages"_a, "layers"_a, "kv_heads"_a, "head_dim"_a, "fp8"_a,
          "windows"_a, "vocabulary"_a)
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
  // An engine that is still open at exit is no leak.
  nb::set_leak_warnings(false);
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("IMAGE_TOKEN") = kImageToken;
  bind_scheduler(m);
  bind_sampler(m);
  bind_executor(m);
}
