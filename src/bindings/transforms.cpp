#include "bindings/transforms.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "derive.h"
#include "runtime/layout.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

/// The dtype and shape of each port, and whether it has a time axis.
auto types_of(const Loop& loop, const std::vector<Port>& ports, const Resizer& resize = {}) {
  std::vector<std::tuple<std::string_view, Shape, bool>> types;
  for (const Port& port : ports) {
    const Node& node = loop.graph[port.node];
    types.emplace_back(name_of(node.dtype), resize(node.shape), port.level == Level::Step);
  }
  return types;
}

}  // namespace

void bind_transforms(nb::module_& module) {
  nb::class_<Loop>(module, "Loop")
      .def("__str__", [](const Loop& loop) { return print(loop); })
      .def_prop_ro("input_types", [](const Loop& self) { return types_of(self, self.inputs); })
      .def_prop_ro("output_types", [](const Loop& self) { return types_of(self, self.outputs); })
      .def("output_types_for",
           [](const Loop& self, nb::handle inputs, int64_t steps) {
             return types_of(self, self.outputs, sizes_of_run(self, to_buffers(inputs), steps));
           })
      .def_prop_ro("obstacle", obstacle_to_transforms)
      .def_prop_ro("has_opaque_backward", has_opaque_backward)
      .def_prop_ro("histories", returned_histories)
      .def_prop_ro("has_nonlinear_backward", has_nonlinear_backward)
      .def("differentiable", differentiable_outputs)
      .def("with_tangents", derive_tangents)
      .def("with_tape", derive_taped)
      .def("mapped", derive_mapped)
      .def("gradient",
           [](const Loop& self, const PortSet& wanted, const PortSet& given,
              const PortSet& partial) { return derive_gradient(self, wanted, {given, partial}); });
  nb::class_<TangentLoop>(module, "TangentLoop")
      .def_ro("loop", &TangentLoop::loop)
      .def_ro("outputs", &TangentLoop::outputs);
  nb::class_<MappedLoop>(module, "MappedLoop")
      .def_ro("loop", &MappedLoop::loop)
      .def_ro("outputs", &MappedLoop::outputs);
  nb::class_<Stage>(module, "Stage")
      .def_ro("loop", &Stage::loop)
      .def_ro("sources", &Stage::sources);
  nb::class_<GradientStages>(module, "GradientStages")
      .def_ro("stages", &GradientStages::stages)
      .def_ro("taped", &GradientStages::taped)
      .def_ro("gradients", &GradientStages::gradients)
      .def_ro("flags", &GradientStages::flags);
}

}  // namespace loopfuse
