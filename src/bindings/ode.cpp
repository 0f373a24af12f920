#include "bindings/ode.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "ode/accepted.h"
#include "ode/dense.h"
#include "ode/grid.h"
#include "ode/search.h"

namespace nb = nanobind;

namespace loopfuse {
namespace {

using namespace ode;

int64_t size_along(nb::handle tensor, int axis) {
  return nb::cast<int64_t>(tensor.attr("shape")[axis]);
}

std::span<const double> to_times(nb::handle times) {
  return {data_of<double>(times), static_cast<size_t>(size_along(times, 0))};
}

DenseOutput to_dense(nb::handle spans, nb::handle coefficients, bool single_time) {
  const auto shape = nb::cast<Shape>(coefficients.attr("shape"));
  const bool is_single = nb::cast<int>(coefficients.attr("itemsize")) == 4;
  return {.dtype = is_single ? DType::Float32 : DType::Float64,
          .steps = shape.at(0),
          .lanes = shape.at(1),
          .terms = shape.at(2),
          .elements = shape.at(3),
          .columns = size_along(spans, 2),
          .spans = data_of<double>(spans),
          .coefficients = data_of(coefficients),
          .single_time = single_time};
}

/// From pairs of the attempts' spans and their lanes.
nb::bytearray accepted_bytes(nb::handle launches) {
  std::vector<Attempts> attempts;
  for (const nb::handle launch : launches) {
    const nb::object spans = launch[0];
    attempts.push_back({data_of<Span>(spans), size_along(spans, 0), size_along(spans, 1),
                        nb::cast<Ints>(launch[1])});
  }
  const std::vector<Span> table = accepted_steps(attempts);
  return nb::bytearray(table.data(), table.size() * sizeof(Span));
}

std::vector<int> parameter_row_axes(const Field& field) {
  std::vector<int> axes;
  for (const Port& port : field.parameter_ports()) {
    axes.push_back(port.row_axis);
  }
  return axes;
}

void bind_types(nb::module_& module) {
  nb::enum_<Output>(module, "Output")
      .value("NOTHING", Output::Nothing)
      .value("STATES", Output::States)
      .value("POLYNOMIALS", Output::Polynomials);
  nb::enum_<Status>(module, "Status", nb::is_arithmetic())
      .value("FRESH", Status::Fresh)
      .value("RUNNING", Status::Running)
      .value("JUMPED", Status::Jumped)
      .value("FINISHED", Status::Finished)
      .value("UNDERFLOW", Status::Underflow)
      .value("NOT_FINITE", Status::NotFinite)
      .value("TOO_MANY_STEPS", Status::TooManySteps);
  nb::class_<Tableau>(module, "Tableau")
      .def_ro("name", &Tableau::name)
      .def_ro("nodes", &Tableau::nodes)
      .def_ro("rows", &Tableau::rows)
      .def_ro("solution", &Tableau::solution)
      .def_ro("midpoint", &Tableau::midpoint)
      .def_prop_ro("is_adaptive", &Tableau::is_adaptive)
      .def_prop_ro("is_explicit", &Tableau::is_explicit)
      .def_prop_ro("evaluations", &Tableau::evaluations);
  nb::class_<Field>(module, "Field")
      .def("adjoint", adjoint_field)
      .def("row_axes", parameter_row_axes);
}

}  // namespace

void bind_ode(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("ode");
  bind_types(module);
  module.def("tableaus", [] { return tableaus(); });
  module.def("make_field", make_field);
  module.def("grid_loop", [](const Field& field, const Tableau& tableau, Output output, bool cubic,
                             bool perturb, bool single_time) {
    return grid_loop(field, tableau, {output, cubic, perturb, single_time});
  });
  module.def(
      "search_loop",
      [](const Field& field, nb::handle event, const Tableau& tableau, bool cubic, bool perturb,
         Output output, int measured, int64_t marks, bool per_element) {
        return search_loop(field, event.is_none() ? nullptr : nb::cast<const Field*>(event),
                           tableau, {output, cubic, perturb, measured, marks, per_element});
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg());
  module.def("bisection_loop", bisection_loop);
  module.def("accepted_steps", accepted_bytes);
  module.def("sample",
             [](nb::handle spans, nb::handle coefficients, nb::handle times, bool single_time,
                const Ints& destinations, int64_t total_lanes, nb::handle values) {
               sample(to_dense(spans, coefficients, single_time), to_times(times), destinations,
                      total_lanes, data_of(values));
             });
  module.def("sample_backward", [](nb::handle spans, nb::handle coefficients, nb::handle times,
                                   bool single_time, nb::handle given, nb::handle gradients) {
    sample_backward(
        to_dense(spans, coefficients, single_time), to_times(times), data_of(given),
        {data_of(gradients[1]), data_of<double>(gradients[0]), data_of<double>(gradients[2])});
  });
}

}  // namespace loopfuse
