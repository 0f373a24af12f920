#include "bindings/host_calls.h"

#include <nanobind/stl/vector.h>

#include "bindings/convert.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

/// It is used while the run has released the GIL.
class PythonRunner : public HostRunner {
 public:
  explicit PythonRunner(nb::object runner) : runner_(std::move(runner)) {}
  ~PythonRunner() override {
    const nb::gil_scoped_acquire gil;
    runner_.reset();
  }

  Buffers operands() override {
    const nb::gil_scoped_acquire gil;
    return to_buffers(runner_.attr("operands"));
  }

  Buffers results() override {
    const nb::gil_scoped_acquire gil;
    return to_buffers(runner_.attr("results"));
  }

  void run(int64_t step) override {
    const nb::gil_scoped_acquire gil;
    runner_(step);
  }

 private:
  nb::object runner_;
};

}  // namespace

void lend_host_calls(Resources& resources, nb::handle open) {
  resources.open_host_call = [open](const HostRequest& request) {
    const nb::gil_scoped_acquire gil;
    return std::make_unique<PythonRunner>(open(HostRequest(request)));
  };
}

void bind_host_calls(nb::module_& module) {
  nb::class_<HostRequest>(module, "HostRequest")
      .def_ro("call", &HostRequest::call)
      .def_ro("arguments", &HostRequest::arguments)
      .def_ro("varies", &HostRequest::varies)
      .def_ro("is_backward", &HostRequest::is_backward)
      .def_ro("gradients", &HostRequest::gradients)
      .def_ro("results", &HostRequest::results);
}

}  // namespace loopfuse
