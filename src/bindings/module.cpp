#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "bindings/events.h"
#include "bindings/executable.h"
#include "bindings/ode.h"
#include "bindings/sde.h"
#include "bindings/transforms.h"
#include "ir/error.h"
#include "lower/lower.h"
#include "toolchain/cache.h"
#include "toolchain/compiler.h"
#include "toolchain/target.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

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

}  // namespace
}  // namespace loopfuse

NB_MODULE(_core, module) {
  using namespace loopfuse;
  nb::set_leak_warnings(false);  // plans live in caches until the interpreter exits
  PyObject* unsupported = PyErr_NewException("loopfuse._core.Unsupported", nullptr, nullptr);
  module.attr("Unsupported") = nb::handle(unsupported);
  const nb::exception<BuildError> build_error(module, "BuildError");
  const nb::exception<NotCapturable> not_capturable(module, "NotCapturable", build_error);
  const nb::exception<InternalError> internal_error(module, "InternalError", PyExc_RuntimeError);
  nb::register_exception_translator(translate_errors, unsupported);

  bind_transforms(module);
  module.def("lower", [](nb::handle description) { return lower(to_recording(description)); });
  bind_executable(module);
  bind_ode(module);
  bind_sde(module);
  bind_events(module);

  module.def("set_parallel_for", set_parallel_for);
  module.def("cache_folder", cache_folder);
  module.def("is_trusted", is_trusted);
  module.def("offer_zig", offer_zig);
  module.def("compiler_command", [] { return Compiler().command(); });
  module.def("cache_counters", [] {
    return std::pair(cache_counters().compiles.load(), cache_counters().hits.load());
  });
  module.def("target_name", [] { return host_target().name; });
}
