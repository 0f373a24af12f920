#include "sde/schemes.h"

#include <algorithm>

#include "ir/error.h"
#include "sde/srk.h"

namespace loopfuse::sde {
namespace {

/// `first + share * second`, for as many entries as `first` has.
Values add(Values first, const Values& second, double share = 1) {
  for (size_t i = 0; i < first.size(); ++i) {
    first[i] = first[i] + second.at(i) * share;
  }
  return first;
}

Values mean(Values first, const Values& second) {
  std::ranges::transform(first, second, first.begin(),
                         [](Value a, Value b) { return (a + b) * 0.5; });
  return first;
}

/// Twice the noise's integral over itself.
Value squared_noise(const Increment& step, bool is_ito) {
  return is_ito ? step.dw * step.dw - cast(step.dt(), step.dw.dtype()) : step.dw * step.dw;
}

/// Milstein's method with a finite difference.
Value milstein_by_difference(const BoundEquation& equation, bool is_ito, const Increment& step,
                             Value y) {
  const Value root = sqrt(step.dt());
  const Value by_drift = scaled(equation.drift(step.start, y), step.dt());
  const Value diffusion = equation.diffusion(step.start, y);
  const Value probe = (is_ito ? y + by_drift : y) + scaled(reshape(diffusion, y.shape()), root);
  const Value difference = equation.diffusion(step.start, probe) - diffusion;
  return y + by_drift + equation.times_noise(diffusion, step.dw) +
         equation.times_noise(difference, squared_noise(step, is_ito)) / cast(2 * root, y.dtype());
}

/// Kidger, Foster, Li and Lyons (2021), Efficient and Accurate Gradients for Neural SDEs.
Values reversible_heun(const BoundEquation& equation, const Increment& step, const Values& states) {
  const Value y = states[0];
  const Value drift = states[1];
  const Value diffusion = states[2];
  const Value mirrored =
      2 * y - states[3] + scaled(drift, step.dt()) + equation.times_noise(diffusion, step.dw);
  const Value next_drift = equation.drift(step.end, mirrored);
  const Value next_diffusion = equation.diffusion(step.end, mirrored);
  const Value next = y + scaled(drift + next_drift, 0.5 * step.dt()) +
                     equation.times_noise(diffusion + next_diffusion, 0.5 * step.dw);
  return {next, next_drift, next_diffusion, mirrored};
}

}  // namespace

Values change_by(Method method, const System& system, bool is_ito, const Increment& step,
                 const Values& states) {
  const Push whole{step.dt(), step.dw};
  Values first = system.change(step.start, states, whole);
  switch (method) {
    case Method::Euler:
      return first;
    case Method::Milstein:
      return add(first, system.correction(step.start, states, 0.5 * squared_noise(step, is_ito)));
    case Method::Midpoint:
      return system.change(step.start + 0.5 * step.dt(), add(states, first, 0.5), whole);
    case Method::Heun:
      return mean(first, system.change(step.end, add(states, first), whole));
    case Method::EulerHeun: {
      const Values by_noise = system.change(step.start, states, {{}, step.dw});
      const Values later = system.change(step.end, add(states, by_noise), {{}, step.dw});
      return add(system.change(step.start, states, {step.dt(), {}}), mean(by_noise, later));
    }
    default:
      throw InternalError("this method needs the diffusion itself");
  }
}

Values step_by(Method method, const Equation& equation, const Values& parameters,
               const Increment& step, const Values& states) {
  const BoundEquation bound(equation, parameters);
  switch (method) {
    case Method::MilsteinWithoutGradients:
      return {milstein_by_difference(bound, equation.is_ito, step, states[0])};
    case Method::Srk:
      return {equation.noise == Noise::Additive ? additive_srk(bound, step, states[0])
                                                : diagonal_srk(bound, step, states[0])};
    case Method::ReversibleHeun:
      return reversible_heun(bound, step, states);
    default:
      return add(states, change_by(method, bound, equation.is_ito, step, states));
  }
}

}  // namespace loopfuse::sde
