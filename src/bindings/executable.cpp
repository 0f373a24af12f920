#include "bindings/executable.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "api/executable.h"
#include "api/relatives.h"
#include "api/summary.h"
#include "bindings/convert.h"
#include "bindings/host_calls.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// From a count of threads, or from the `Queue` of python/loopfuse/_run/gpu.py, which must outlive
/// the result.
Resources to_resources(nb::handle lent) {
  if (nb::isinstance<nb::int_>(lent)) {
    return {.threads = python_threads(nb::cast<int64_t>(lent))};
  }
  const auto allocate = [lent](int64_t bytes) {
    const nb::gil_scoped_acquire gil;
    return data_of<char>(lent.attr("allocate")(bytes));
  };
  GpuQueue queue{to_pointer(lent.attr("stream")), to_pointer(lent.attr("cublas")), allocate};
  nb::try_cast(lent.attr("chunk_bytes"), queue.chunk_bytes);  // None leaves the default
  return {.queue = std::move(queue)};
}

/// From None, or from a `Trial` of python/loopfuse/_run/first_run.py.
Trial to_trial(nb::handle trial) {
  if (trial.is_none()) {
    return {};
  }
  const auto compare = [trial](int64_t steps) {
    const nb::gil_scoped_acquire gil;
    const nb::object results = trial.attr("compare")(steps);
    std::vector<Comparison> comparisons;
    for (const nb::handle result : results) {
      comparisons.push_back({nb::cast<double>(result[0]), nb::cast<double>(result[1]),
                             nb::cast<bool>(result[2]), nb::cast<bool>(result[3])});
    }
    return comparisons;
  };
  const auto race = [trial](int64_t steps) {
    const nb::gil_scoped_acquire gil;
    const auto [kernel, pytorch] = nb::cast<std::pair<double, double>>(trial.attr("race")(steps));
    return Seconds{kernel, pytorch};
  };
  const auto warn = [trial](const std::string& message) {
    const nb::gil_scoped_acquire gil;
    trial.attr("warn")(message);
  };
  return {compare, race, warn};
}

void forward(const Variant& self, nb::handle inputs, nb::handle results, nb::handle tape,
             int64_t steps, nb::handle lent, nb::handle host_calls) {
  const Buffers sources = to_buffers(inputs);
  const Buffers targets = to_buffers(results);
  void* address = data_of(tape);
  Resources resources = to_resources(lent);
  lend_host_calls(resources, host_calls);
  const nb::gil_scoped_release release;
  self.forward(sources, targets, address, steps, resources);
}

void backward(const Variant& self, nb::handle inputs, nb::handle result_gradients,
              nb::handle input_gradients, nb::handle tape, int64_t steps, nb::handle lent,
              nb::handle host_calls) {
  const Buffers sources = to_buffers(inputs);
  const Buffers given = to_buffers(result_gradients);
  const Buffers targets = to_buffers(input_gradients);
  void* address = data_of(tape);
  Resources resources = to_resources(lent);
  lend_host_calls(resources, host_calls);
  const nb::gil_scoped_release release;
  self.backward(sources, given, targets, address, steps, resources);
}

void bind_backends(nb::module_& module) {
  const nb::class_<Backend> backend(module, "Backend");
  module.def("cpu_backend", cpu_backend, nb::rv_policy::reference);
  nb::class_<cuda::Nvrtc>(module, "Nvrtc")
      .def(nb::init<const std::string&>())
      .def("image", [](const cuda::Nvrtc& self, const std::string& source, int architecture) {
        const std::string image = self.image(source, architecture);
        return nb::bytes(image.data(), image.size());
      });
  nb::class_<cuda::GpuBackend, Backend>(module, "GpuBackend")
      .def(nb::init<const std::string&, const std::string&, const cuda::Nvrtc&, int>());
}

void bind_variant(nb::module_& module) {
  nb::class_<Summary>(module, "Summary")
      .def_ro("rows", &Summary::rows)
      .def_ro("hoisted", &Summary::hoisted)
      .def_ro("saved", &Summary::saved);
  nb::class_<Variant>(module, "Variant")
      .def_prop_ro("wanted", [](const Variant& self) { return self.key().wanted; })
      .def_prop_ro("low_memory", [](const Variant& self) { return self.key().low_memory; })
      .def_prop_ro("rows", [](const Variant& self) { return self.key().rows; })
      .def_prop_ro("differentiable", &Variant::differentiable)
      .def_prop_ro("needed", &Variant::needed_by_backward)
      .def_prop_ro("host_gradients", &Variant::host_gradients)
      .def("tape_bytes",
           [](const Variant& self, int64_t steps, nb::handle inputs) {
             return self.tape_bytes(steps, to_buffers(inputs));
           })
      .def("summary", [](const Variant& self) { return summarize(self.program()); })
      .def("source", [](const Variant& self, bool is_backward,
                        bool as_cuda) { return source_of(self.program(), is_backward, as_cuda); })
      .def(
          "prepare_forward",
          [](const Variant& self, int64_t steps, nb::handle trial) {
            self.prepare_forward(steps, to_trial(trial));
          },
          nb::arg(), nb::arg().none(), WithoutGil())
      .def(
          "prepare_backward",
          [](const Variant& self, const Flags& given, const Flags& partial, int64_t steps,
             nb::handle trial) {
            const auto [inputs, flagged] =
                self.prepare_backward(given, partial, steps, to_trial(trial));
            return std::pair(inputs, flagged);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def("forward", forward, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("backward", backward, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
}

auto kernel_inputs(const StepSplit& split) {
  std::vector<std::pair<int, int>> inputs;
  inputs.reserve(split.inputs.size());
  for (const RecordedInput& input : split.inputs) {
    inputs.emplace_back(input.tensor, static_cast<int>(input.role));
  }
  return inputs;
}

}  // namespace

void bind_executable(nb::module_& module) {
  bind_backends(module);
  bind_host_calls(module);
  bind_variant(module);
  nb::class_<StepSplit>(module, "StepSplit")
      .def_ro("ahead", &StepSplit::ahead)
      .def_ro("on", &StepSplit::on)
      .def_ro("behind", &StepSplit::behind)
      .def_ro("hosted", &StepSplit::hosted)
      .def_prop_ro("inputs", kernel_inputs)
      .def_ro("outputs", &StepSplit::outputs);
  nb::class_<Relatives>(module, "Relatives").def(nb::init<bool>(), nb::arg("follows_sizes") = true);
  nb::class_<Executable>(module, "Executable")
      .def(nb::init<const Loop&, const Backend&>(), nb::keep_alive<1, 3>())
      .def(
          "__init__",
          [](Executable* self, const nb::tuple& description, const Backend& backend,
             Relatives& relatives) {
            new (self) Executable(to_recording(description), backend, relatives);
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("numbers", &Executable::numbers)
      .def_prop_ro("size_inputs", &Executable::size_inputs)
      .def_prop_ro("split", &Executable::split)
      .def_prop_ro("loop", &Executable::loop)
      .def_prop_ro("loop_at_own_sizes", &Executable::loop_at_own_sizes)
      .def("costs",
           [](const Executable& self, bool has_gradients, double share, double copied,
              double gathered) {
             const Launch launch{has_gradients, share, copied, gathered};
             const LaunchCosts& costs = self.costs();
             return std::tuple(costs.of_eager_step(launch), costs.of_fused_step(launch),
                               costs.of_starting(launch));
           })
      .def_prop_ro("outweighs_host_calls", &Executable::outweighs_host_calls)
      .def("rethrow_failure", &Executable::rethrow_failure)
      .def(
          "variant",
          [](const Executable& self, Flags wanted, bool low_memory, int64_t rows) {
            return &self.variant({std::move(wanted), low_memory, rows});
          },
          nb::rv_policy::reference_internal, WithoutGil());
}

}  // namespace loopfuse
