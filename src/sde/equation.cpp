#include "sde/equation.h"

#include "ir/error.h"

namespace loopfuse::sde {

Values BoundEquation::evaluate(Value time, Value state, Value dw) const {
  const ode::Field& field = equation_.field;
  Values arguments{time, state};
  if (!equation_.has_diffusion()) {
    const Shape& shape = field.body.graph[field.state_ports()[1].node].shape;
    arguments.push_back(dw ? dw : constant(state.graph(), 0, state.dtype(), shape));
  }
  return ode::call(field.body, joined(arguments, parameters_));
}

Value BoundEquation::drift(Value time, Value state) const { return evaluate(time, state)[0]; }

Value BoundEquation::diffusion(Value time, Value state) const {
  expect(equation_.has_diffusion(), "a method needs the diffusion, and has only its product");
  return evaluate(time, state)[1];
}

Value BoundEquation::times_noise(Value diffusion, Value dw) const {
  if (equation_.noise == Noise::Diagonal) {
    return diffusion * dw;
  }
  return reshape(sum(diffusion * unsqueeze(dw, 1), {2}), {diffusion.size(0), diffusion.size(1)});
}

Value BoundEquation::noise_term(Value time, Value state, Value dw) const {
  const Value second = evaluate(time, state, dw)[1];
  return equation_.has_diffusion() ? times_noise(second, dw) : second;
}

Loop BoundEquation::diffusion_function(const Values& arguments) const {
  const auto formula = [&](const Values& given) {
    const BoundEquation inner(equation_, Values(given.begin() + 2, given.end()));
    return Values{inner.diffusion(given[0], given[1])};
  };
  Loop function = ode::trace(formula, arguments, 2);
  ode::require_smooth(function, "the diffusion");
  return function;
}

Value BoundEquation::diffusion_gradient(Value time, Value state, Value cotangent) const {
  const Values arguments = joined({time, state}, parameters_);
  const PortSet wanted = joined({false, true}, PortSet(parameters_.size()));
  return ode::pull_back(diffusion_function(arguments), arguments, wanted, {cotangent})[0];
}

Value BoundEquation::diffusion_tangent(Value time, Value state, Value direction) const {
  const Values arguments = joined({time, state}, parameters_);
  return ode::push_forward(diffusion_function(arguments), arguments, {{}, direction})[0];
}

Values BoundEquation::change(Value time, const Values& states, const Push& push) const {
  // With the same arguments as the noise's term, so that the two share their work.
  const Value by_drift = push.dt ? scaled(evaluate(time, states[0], push.dw)[0], push.dt) : Value();
  return {plus(by_drift, push.dw ? noise_term(time, states[0], push.dw) : Value())};
}

Values BoundEquation::correction(Value time, const Values& states, Value weights) const {
  const Value state = states[0];
  if (equation_.noise == Noise::Additive) {
    return {full_like(state, 0)};
  }
  weights = equation_.noise == Noise::Diagonal ? weights : unsqueeze(weights, 1);
  return {diffusion_gradient(time, state, diffusion(time, state) * weights)};
}

}  // namespace loopfuse::sde
