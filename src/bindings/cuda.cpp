#include "bindings/cuda.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "cuda/device_program.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

using cuda::DeviceProgram;

char* data_of(nb::handle tensor) {
  return static_cast<char*>(to_buffers(nb::make_tuple(tensor))[0].data);
}

/// From the `Queue` of python/loopfuse/_launch/gpu.py, which must outlive the result.
cuda::Queue to_queue(nb::handle queue) {
  const auto handle = [&](const char* name) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has only integers
    return reinterpret_cast<cuda::Handle>(nb::cast<uintptr_t>(queue.attr(name)));
  };
  const auto allocate = [queue](int64_t bytes) {
    const nb::gil_scoped_acquire gil;
    return data_of(queue.attr("allocate")(bytes));
  };
  return {handle("stream"), handle("cublas"), allocate,
          nb::cast<int64_t>(queue.attr("chunk_bytes")),
          nb::cast<int64_t>(queue.attr("graph_steps"))};
}

std::string source_of(const Kernel& kernel, DeviceLimits limits) {
  return emit_device(make_schedule(kernel.schedule().loop, Dialect::Cuda), limits).source;
}

void bind_device_program(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<DeviceProgram>(module, "DeviceProgram")
      .def(nb::init<const Program&, const cuda::Device&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def(
          "build", [](const DeviceProgram& self) { self.module(self.program().kernel()); },
          Released())
      .def(
          "build_backward",
          [](const DeviceProgram& self, const PortSet& given, const PortSet& partial) {
            const Program::Gradient& gradient = self.program().gradient({given, partial});
            self.module(gradient.kernel);
            return std::pair(gradient.differentiated, gradient.flagged);
          },
          Released())
      .def("forward",
           [](const DeviceProgram& self, nb::handle inputs, nb::handle outputs, nb::handle tape,
              int64_t steps, nb::handle lent) {
             const std::vector<Buffer> sources = to_buffers(inputs);
             const std::vector<Buffer> targets = to_buffers(outputs);
             char* address = data_of(tape);
             const cuda::Queue queue = to_queue(lent);
             const nb::gil_scoped_release release;
             self.forward(sources, targets, address, steps, queue);
           })
      .def("backward",
           [](const DeviceProgram& self, nb::handle inputs, nb::handle output_gradients,
              nb::handle input_gradients, nb::handle tape, int64_t steps, nb::handle lent) {
             const std::vector<Buffer> sources = to_buffers(inputs);
             const std::vector<Buffer> given = to_buffers(output_gradients);
             const std::vector<Buffer> targets = to_buffers(input_gradients);
             char* address = data_of(tape);
             const cuda::Queue queue = to_queue(lent);
             const nb::gil_scoped_release release;
             self.backward(sources, given, targets, address, steps, queue);
           });
}

}  // namespace

void bind_cuda(nb::module_& module) {
  nb::class_<cuda::Nvrtc>(module, "Nvrtc")
      .def(nb::init<const std::string&>())
      .def("cubin", [](const cuda::Nvrtc& self, const std::string& source, int architecture) {
        const std::string cubin = self.cubin(source, architecture);
        return nb::bytes(cubin.data(), cubin.size());
      });
  nb::class_<DeviceLimits>(module, "DeviceLimits").def(nb::init<int64_t, int64_t>());
  nb::class_<cuda::Device>(module, "Device")
      .def(nb::init<const std::string&, const std::string&, const cuda::Nvrtc&, int>())
      .def_prop_ro("limits", &cuda::Device::limits);
  bind_device_program(module);

  module.def("cuda_source", [](const Program& program, DeviceLimits limits) {
    return source_of(program.kernel(), limits);
  });
  module.def("cuda_backward_source",
             [](const Program& program, const PortSet& given, DeviceLimits limits) {
               return source_of(program.gradient(given).kernel, limits);
             });
}

}  // namespace loopfuse
