#include "sde/adjoint.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse::sde {
namespace {

/// Builds values from an equation, a time, a state and further values that it holds fixed.
using Terms = std::function<Values(const BoundEquation&, Value, Value, const Values&)>;

/// The gradients of an equation's terms by the state, then by the wanted parameters.
class Gradients {
 public:
  Gradients(const Equation& equation, const Values& parameters, const PortSet& wanted)
      : equation_(equation), parameters_(parameters), wanted_(wanted) {}

  Values operator()(const Terms& terms, Value time, Value state, const Values& fixed,
                    const Values& cotangents) const {
    const int moving = 2 + count_of(fixed);
    const auto formula = [&](const Values& given) {
      const BoundEquation inner(equation_, Values(given.begin() + moving, given.end()));
      return terms(inner, given[0], given[1], Values(given.begin() + 2, given.begin() + moving));
    };
    const Values arguments = joined(joined({time, state}, fixed), parameters_);
    const PortSet chosen = joined(joined({false, true}, PortSet(fixed.size())), wanted_);
    return ode::pull_back(ode::trace(formula, arguments, moving), arguments, chosen, cotangents);
  }

 private:
  const Equation& equation_;
  const Values& parameters_;
  const PortSet& wanted_;
};

Values diffusion_of(const BoundEquation& equation, Value time, Value y, const Values& /*fixed*/) {
  return {equation.diffusion(time, y)};
}

/// For each column of a diffusion that is not diagonal: one there, and zero in the others.
Values column_masks(Value diffusion) {
  constexpr int64_t kMostColumns = 16;  // each is a copy of the diffusion's derivatives
  if (diffusion.size(2) > kMostColumns) {
    throw Unsupported("the adjoint of an Ito equation takes at most 16 general noises");
  }
  Values masks;
  for (int64_t column = 0; column < diffusion.size(2); ++column) {
    const Value is_own =
        equal(iota(diffusion.graph(), diffusion.size(2)), static_cast<double>(column));
    masks.push_back(cast(is_own, diffusion.dtype()));
  }
  return masks;
}

Value column_of(Value diffusion, int64_t column) {
  return reshape(slice(diffusion, 2, column, 1), {diffusion.size(0), diffusion.size(1)});
}

/// The state and its gradient as they go back in time.
class AdjointSystem : public System {
 public:
  AdjointSystem(const Equation& equation, const Values& parameters, const PortSet& wanted)
      : equation_(equation),
        forward_(equation, parameters),
        gradients_(equation, parameters, wanted) {}

  [[nodiscard]] Values change(Value time, const Values& states, const Push& push) const override {
    const Value y = states[0];
    const Value adjoint = states[1];
    const Values fixed =
        joined(push.dt ? Values{push.dt} : Values(), push.dw ? Values{push.dw} : Values());
    const Terms terms = [&](const BoundEquation& equation, Value t, Value x, const Values& own) {
      const Push inner{push.dt ? own.front() : Value(), push.dw ? own.back() : Value()};
      const Value plain = equation.change(t, {x}, inner)[0];
      return Values{is_corrected(push) ? plain - scaled(self_derivative(equation, t, x), inner.dt)
                                       : plain};
    };
    Values gradients = gradients_(terms, -time, y, fixed, {adjoint});
    if (is_corrected(push)) {
      const Value cotangent = scaled(passed_back(-time, y, adjoint), push.dt);
      std::ranges::transform(gradients, gradients_(diffusion_of, -time, y, {}, {cotangent}),
                             gradients.begin(), plus);
    }
    return joined({-terms(forward_, -time, y, fixed)[0]}, gradients);
  }

  /// For diagonal noise.
  [[nodiscard]] Values correction(Value time, const Values& states, Value weights) const override {
    const Value y = states[0];
    const Value weighted = states[1] * weights;
    const Value diffusion = forward_.diffusion(-time, y);
    const Value ones = full_like(y, 1);
    const Terms terms = [](const BoundEquation& equation, Value t, Value x, const Values& own) {
      return Values{equation.diffusion(t, x), equation.diffusion_gradient(t, x, own[0])};
    };
    const Value slope = forward_.diffusion_gradient(-time, y, ones);
    return joined(forward_.correction(-time, {y}, weights),
                  gradients_(terms, -time, y, {weighted * diffusion}, {weighted * slope, -ones}));
  }

 private:
  /// Time runs backwards only in Stratonovich's calculus, so Ito's drift goes there and back.
  [[nodiscard]] bool is_corrected(const Push& push) const {
    return push.dt && equation_.is_ito && equation_.noise != Noise::Additive;
  }

  /// The sum, over the diffusion's columns, of each one's derivative along itself.
  [[nodiscard]] Value self_derivative(const BoundEquation& equation, Value time, Value y) const {
    const Value diffusion = equation.diffusion(time, y);
    if (equation_.noise == Noise::Diagonal) {
      return equation.diffusion_gradient(time, y, diffusion);
    }
    Value total;
    for (int64_t column = 0; column < diffusion.size(2); ++column) {
      const Value along = equation.diffusion_tangent(time, y, column_of(diffusion, column));
      total = plus(total, column_of(along, column));
    }
    return total;
  }

  /// The adjoint, passed back through each column of the diffusion.
  [[nodiscard]] Value passed_back(Value time, Value y, Value adjoint) const {
    if (equation_.noise == Noise::Diagonal) {
      return forward_.diffusion_gradient(time, y, adjoint);
    }
    Values columns;
    for (const Value& mask : column_masks(forward_.diffusion(time, y))) {
      const Value passed = forward_.diffusion_gradient(time, y, unsqueeze(adjoint, 2) * mask);
      columns.push_back(unsqueeze(passed, 2));
    }
    return concat(columns, 2);
  }

  const Equation& equation_;
  BoundEquation forward_;
  Gradients gradients_;
};

/// Undoes a step of the reversible Heun method, and takes the gradients back through it.
Values undo_reversible_heun(const Equation& equation, const Values& parameters,
                            const PortSet& wanted, const Increment& step, const Values& states) {
  const BoundEquation forward(equation, parameters);
  const auto [y, drift, diffusion, auxiliary] =
      std::tuple(states[0], states[1], states[2], states[3]);
  const Value mirrored =
      2 * y - auxiliary - scaled(drift, step.dt()) - forward.times_noise(diffusion, step.dw);
  const Value earlier_drift = forward.drift(-step.end, mirrored);
  const Value earlier_diffusion = forward.diffusion(-step.end, mirrored);
  const Value earlier = y - scaled(drift + earlier_drift, 0.5 * step.dt()) -
                        forward.times_noise(diffusion + earlier_diffusion, 0.5 * step.dw);

  // The gradients of the drift and the diffusion, given one for their term in a step.
  const auto at_drift = [&](Value gradient) { return scaled(gradient, step.dt()); };
  const auto at_diffusion = [&](Value gradient) {
    return equation.noise == Noise::Diagonal ? gradient * step.dw
                                             : unsqueeze(gradient, 2) * unsqueeze(step.dw, 1);
  };
  const Terms both = [](const BoundEquation& inner, Value t, Value x, const Values&) {
    return Values{inner.drift(t, x), inner.diffusion(t, x)};
  };
  const Value half = 0.5 * states[4];
  const Values found = Gradients(equation, parameters, wanted)(
      both, -step.start, auxiliary, {},
      {states[5] + at_drift(half), states[6] + at_diffusion(half)});
  const Value at_auxiliary = states[7] + found[0];
  return joined({earlier, earlier_drift, earlier_diffusion, mirrored, states[4] + 2 * at_auxiliary,
                 at_drift(half + at_auxiliary), at_diffusion(half + at_auxiliary), -at_auxiliary},
                Values(found.begin() + 1, found.end()));
}

}  // namespace

Values adjoint_step(Method method, const Equation& equation, const Values& parameters,
                    const PortSet& wanted, const Increment& step, const Values& states) {
  if (method == Method::ReversibleHeun) {
    return undo_reversible_heun(equation, parameters, wanted, step, states);
  }
  const AdjointSystem system(equation, parameters, wanted);
  Values results = change_by(method, system, equation.is_ito, step, states);
  std::ranges::transform(states, results, results.begin(), plus);
  return results;
}

}  // namespace loopfuse::sde
