#include "bindings/sde.h"

#include <nanobind/stl/vector.h>

#include "sde/loops.h"

namespace nb = nanobind;

namespace loopfuse {

void bind_sde(nb::module_& parent) {
  using namespace sde;
  nb::module_ module = parent.def_submodule("sde");
  nb::enum_<Noise>(module, "Noise")
      .value("DIAGONAL", Noise::Diagonal)
      .value("SCALAR", Noise::Scalar)
      .value("ADDITIVE", Noise::Additive)
      .value("GENERAL", Noise::General);
  nb::enum_<Method>(module, "Method")
      .value("EULER", Method::Euler)
      .value("MILSTEIN", Method::Milstein)
      .value("MILSTEIN_WITHOUT_GRADIENTS", Method::MilsteinWithoutGradients)
      .value("SRK", Method::Srk)
      .value("MIDPOINT", Method::Midpoint)
      .value("HEUN", Method::Heun)
      .value("EULER_HEUN", Method::EulerHeun)
      .value("REVERSIBLE_HEUN", Method::ReversibleHeun);
  nb::class_<Equation>(module, "Equation").def(nb::init<ode::Field, Noise, bool>());
  module.def("solver_loop", solver_loop);
  module.def("adjoint_loop", adjoint_loop);
  module.def("knots_between", [](double start, double end, double dt, bool single) {
    const std::vector<double> knots = knots_between(start, end, dt, single);
    return nb::bytearray(knots.data(), knots.size() * sizeof(double));
  });
}

}  // namespace loopfuse
