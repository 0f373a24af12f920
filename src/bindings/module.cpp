#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "bindings/cuda.h"
#include "bindings/events.h"
#include "bindings/ode.h"
#include "ir/error.h"
#include "lower/lower.h"
#include "runtime/cache.h"
#include "runtime/run.h"
#include "runtime/summary.h"
#include "runtime/target.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

char* tape_address(nb::handle tape) {
  return static_cast<char*>(to_buffers(nb::make_tuple(tape))[0].data);
}

void translate_errors(const std::exception_ptr& error, void* unsupported_type) {
  try {
    std::rethrow_exception(error);
  } catch (const Unsupported& unsupported) {
    PyErr_SetObject(static_cast<PyObject*>(unsupported_type),
                    nb::make_tuple(unsupported.what(), unsupported.call()).ptr());
  } catch (const KernelFault& fault) {
    const bool is_index = fault.fault() == lf::Fault::IndexOutOfRange;
    PyErr_SetString(is_index ? PyExc_IndexError : PyExc_RuntimeError, fault.what());
  } catch (const Interrupted&) {
    expect(PyErr_Occurred() != nullptr, "a signal handler left no exception");
  }
}

void bind_program(nb::module_& module) {
  nb::class_<Summary>(module, "Summary")
      .def_ro("rows", &Summary::rows)
      .def_ro("row_elements", &Summary::row_elements)
      .def_ro("hoisted", &Summary::hoisted)
      .def_ro("saved", &Summary::saved);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const Loop&, const PortSet&, bool, int64_t>(), WithoutGil())
      .def(
          "build", [](const Program& self) { self.kernel().entries(); }, WithoutGil())
      .def(
          "build_backward",
          [](const Program& self, const PortSet& given, const PortSet& partial) {
            const Program::Gradient& gradient = self.gradient({given, partial});
            gradient.kernel.entries();
            return std::pair(gradient.differentiated, gradient.flagged);
          },
          WithoutGil())
      .def("source", [](const Program& self) { return self.kernel().source(); })
      .def("backward_source",
           [](const Program& self, const PortSet& given) {
             return self.gradient(given).kernel.source();
           })
      .def("summary", summarize)
      .def("differentiable", &Program::differentiable)
      .def("needed_by_backward", &Program::needed_by_backward)
      .def("tape_bytes", &Program::tape_bytes)
      .def("forward",
           [](const Program& self, nb::handle inputs, nb::handle outputs, nb::handle tape,
              int64_t steps, int64_t threads) {
             const std::vector<Buffer> sources = to_buffers(inputs);
             const std::vector<Buffer> targets = to_buffers(outputs);
             char* address = tape_address(tape);
             const nb::gil_scoped_release release;
             self.forward(sources, targets, address, steps, python_host(threads));
           })
      .def("backward",
           [](const Program& self, nb::handle inputs, nb::handle output_gradients,
              nb::handle input_gradients, nb::handle tape, int64_t steps, int64_t threads) {
             const std::vector<Buffer> sources = to_buffers(inputs);
             const std::vector<Buffer> given = to_buffers(output_gradients);
             const std::vector<Buffer> targets = to_buffers(input_gradients);
             char* address = tape_address(tape);
             const nb::gil_scoped_release release;
             self.backward(sources, given, targets, address, steps, python_host(threads));
           });
}

}  // namespace
}  // namespace loopfuse

NB_MODULE(_core, module) {
  using namespace loopfuse;
  nb::set_leak_warnings(false);  // plans live in caches until the interpreter exits
  PyObject* unsupported = PyErr_NewException("loopfuse._core.Unsupported", nullptr, nullptr);
  module.attr("Unsupported") = nb::handle(unsupported);
  const nb::exception<BuildError> build_error(module, "BuildError");
  nb::register_exception_translator(translate_errors, unsupported);

  nb::class_<Loop>(module, "Loop").def("__str__", [](const Loop& loop) { return print(loop); });
  module.def("lower", [](nb::handle description) { return lower(to_recording(description)); });
  bind_program(module);
  bind_ode(module);
  bind_events(module);
  bind_cuda(module);

  module.def("set_parallel_for", set_parallel_for);
  module.def("cache_folder", cache_folder);
  module.def("cache_counters", [] {
    return std::pair(cache_counters().compiles.load(), cache_counters().hits.load());
  });
  module.def("target_name", [] { return host_target().name; });
}
