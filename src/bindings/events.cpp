#include "bindings/events.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "events/emit_neuron.h"
#include "events/simulation.h"
#include "toolchain/cache.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

/// The elements of a contiguous tensor of T. None has none.
template <class T>
std::span<T> elements_of(nb::handle tensor) {
  if (tensor.is_none()) {
    return {};
  }
  return {data_of<T>(tensor), nb::cast<size_t>(tensor.attr("numel")())};
}

double* numbers_of(nb::handle tensor) { return elements_of<double>(tensor).data(); }

std::vector<double> copy_of(nb::handle tensor) {
  const std::span<double> elements = elements_of<double>(tensor);
  return {elements.begin(), elements.end()};
}

int64_t extent_of(nb::handle tensor, int axis) {
  return nb::cast<int64_t>(tensor.attr("size")(axis));
}

/// `tensor` has the shape (1 or trials, 1 or neurons, columns).
events::Table table_of(nb::handle tensor) {
  const int64_t neurons = extent_of(tensor, 1);
  const int64_t columns = extent_of(tensor, 2);
  return {.values = copy_of(tensor),
          .trial_stride = extent_of(tensor, 0) == 1 ? 0 : neurons * columns,
          .neuron_stride = neurons == 1 ? 0 : columns};
}

struct CompiledNeuron {
  CompiledNeuron(const Loop& recorded, int own_states, int conditions, std::vector<bool> is_complex,
                 bool is_refractory, std::optional<std::vector<int>> held) {
    events::Model model = events::build_model(
        recorded, {own_states, conditions, std::move(is_complex), is_refractory, std::move(held)});
    states = count_of(model.states);
    const std::string source = events::emit_neuron(std::move(model));
    kernel = static_cast<const lf::NeuronKernel*>(load_symbol(source, lf::kNeuronSymbol));
  }

  int states;
  const lf::NeuronKernel* kernel;
};

/// `job` is a Job and `arrays` are Arrays, both from python/loopfuse/events/_engine.py.
void simulate(events::Simulation* self, nb::handle job, nb::handle arrays, nb::handle samples,
              bool keeps_tape, int64_t threads) {
  const auto& neuron = nb::cast<const CompiledNeuron&>(job.attr("neuron"));
  const Threads lent = python_threads(threads);
  const events::Connections connections{.inputs = nb::cast<int64_t>(job.attr("inputs")),
                                        .neurons = nb::cast<int64_t>(job.attr("neurons")),
                                        .numbers = extent_of(arrays.attr("weights"), 1),
                                        .weights = elements_of<double>(arrays.attr("weights")),
                                        .delays = elements_of<double>(arrays.attr("delays")),
                                        .positions = elements_of<int64_t>(job.attr("positions"))};
  events::Setup setup{.kernel = neuron.kernel,
                      .network = {connections, lent},
                      .states = neuron.states,
                      .parameters = table_of(arrays.attr("parameters")),
                      .initial = table_of(arrays.attr("initial")),
                      .sample_times = copy_of(arrays.attr("sample_times")),
                      .limits = {.t_end = nb::cast<double>(job.attr("t_end")),
                                 .rtol = nb::cast<double>(job.attr("rtol")),
                                 .atol = nb::cast<double>(job.attr("atol"))},
                      .max_spikes = nb::cast<int64_t>(job.attr("max_spikes")),
                      .keeps_tape = keeps_tape};
  const events::Stimulus stimulus{.rows = extent_of(arrays.attr("times"), 0),
                                  .width = extent_of(arrays.attr("times"), 1),
                                  .times = numbers_of(arrays.attr("times")),
                                  .sources = elements_of<int64_t>(job.attr("sources")).data()};
  double* sampled = numbers_of(samples);
  const nb::gil_scoped_release release;
  new (self) events::Simulation(std::move(setup), stimulus, sampled, lent);
}

void differentiate_simulation(const events::Simulation& self, nb::handle spikes, nb::handle samples,
                              nb::handle found, int64_t threads) {
  const events::Gradients gradients{.spikes = numbers_of(spikes),
                                    .samples = numbers_of(samples),
                                    .input_times = numbers_of(found.attr("times")),
                                    .weights = numbers_of(found.attr("weights")),
                                    .delays = numbers_of(found.attr("delays")),
                                    .parameters = numbers_of(found.attr("parameters")),
                                    .initial = numbers_of(found.attr("initial")),
                                    .sample_times = numbers_of(found.attr("sample_times"))};
  const nb::gil_scoped_release release;
  self.backward(gradients, python_threads(threads));
}

}  // namespace

void bind_events(nb::module_& module) {
  using events::Simulation;
  nb::class_<CompiledNeuron>(module, "CompiledNeuron")
      .def(nb::init<const Loop&, int, int, std::vector<bool>, bool,
                    std::optional<std::vector<int>>>(),
           nb::arg("recorded"), nb::arg("states"), nb::arg("conditions"), nb::arg("is_complex"),
           nb::arg("is_refractory"), nb::arg("held").none(),
           nb::call_guard<nb::gil_scoped_release>())
      .def_ro("states", &CompiledNeuron::states);

  nb::class_<Simulation>(module, "Simulation")
      .def("__init__", simulate)
      .def("most_spikes", &Simulation::most_spikes)
      .def("arrivals", &Simulation::arrivals)
      .def("tape_bytes", &Simulation::tape_bytes)
      .def("copy_spikes",
           [](const Simulation& self, nb::handle times, nb::handle neurons) {
             self.copy_spikes(numbers_of(times), elements_of<int64_t>(neurons).data());
           })
      .def("backward", differentiate_simulation, nb::arg("spikes").none(),
           nb::arg("samples").none(), nb::arg("found"), nb::arg("threads"));
}

}  // namespace loopfuse
