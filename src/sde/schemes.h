#pragma once

#include "sde/equation.h"

// One step of each method, in the variants that torchsde uses.
namespace loopfuse::sde {

enum class Method : uint8_t {
  Euler,
  Milstein,
  MilsteinWithoutGradients,
  Srk,
  Midpoint,
  Heun,
  EulerHeun,
  ReversibleHeun,
};

/// A step's times, and the Brownian motion between them.
struct Increment {
  Value start;
  Value end;
  Value dw;
  Value area = {};  // the integral over the step of W(t) - W(start); only for Srk

  [[nodiscard]] Value dt() const { return end - start; }
};

/// The change of each entry of a system, by a method that needs no more than a System gives.
Values change_by(Method method, const System& system, bool is_ito, const Increment& step,
                 const Values& states);

/// The next states, by any method. ReversibleHeun has three more after the equation's own: the
/// drift and the diffusion at an auxiliary state, and that state.
Values step_by(Method method, const Equation& equation, const Values& parameters,
               const Increment& step, const Values& states);

}  // namespace loopfuse::sde
