#include "ode/rosenbrock.h"

#include <algorithm>
#include <limits>

#include "autodiff/obstacles.h"
#include "ir/error.h"
#include "ir/matrices.h"
#include "ir/text.h"
#include "lower/own_gradient.h"
#include "ode/jacobian.h"

namespace loopfuse::ode {
namespace {

/// Solves with 1 - scale * Jacobian.
class StageMatrix {
 public:
  StageMatrix(Value jacobian, Value scale)
      : matrix_(cast(equal(diagonal_offsets(jacobian), 0), scale.dtype()) - jacobian * scale),
        factors_(lu(detach(matrix_), /*must_be_regular=*/false)) {}  // step control mends a NaN

  [[nodiscard]] Value solve(Value sides) const { return lu_solve(matrix_, factors_, sides, false); }

 private:
  Value matrix_;
  Value factors_;
};

/// The field's derivatives at the start of a step.
class Linearization {
 public:
  Linearization(const Systems& systems, const Loop& body, const Values& arguments, int moving,
                Value scale)
      : side_(systems.variables()),
        scale_(scale),
        derivatives_(finite(systems.jacobian(looking_through(body), arguments))),
        matrix_(by_states(derivatives_), scale) {
    if (hides_derivatives(body, moving)) {
      const Value open = by_states(finite(systems.jacobian(body, arguments)));
      hidden_ = by_states(derivatives_) - open;
      open_matrix_.emplace(open, scale);
    }
  }

  [[nodiscard]] Value by_time() const { return slice(derivatives_, 2, side_, 1); }

  [[nodiscard]] Value solve(Value sides) const {
    const Value solved = matrix_.solve(sides);
    if (!open_matrix_) {
      return solved;
    }
    // For gradients, what the user has detached is an input that moves as the solution does.
    // Differentiating the solve above instead would cost them the method's order.
    const Value driven = open_matrix_->solve(sides + matmul(hidden_, detach(solved)) * scale_);
    return with_gradient(solved, {driven}, [](Value gradient) { return Values{gradient}; });
  }

 private:
  /// Any matrix gives a consistent step, so one may leave a point where a slope is infinite.
  static Value finite(Value x) {
    return where(abs(x) < std::numeric_limits<double>::infinity(), x, 0);
  }

  [[nodiscard]] Value by_states(Value derivatives) const { return slice(derivatives, 2, 0, side_); }

  int64_t side_;
  Value scale_;
  Value derivatives_;
  StageMatrix matrix_;
  Value hidden_;  // the part of the Jacobian that gradients do not pass through
  std::optional<StageMatrix> open_matrix_;
};

}  // namespace

Step rosenbrock_step(const BoundField& field, const Tableau& tableau, const Interval& interval,
                     const Values& states) {
  if (const std::string obstacle = obstacle_to_transforms(field.body()); !obstacle.empty()) {
    throw Unsupported(text("a stiff method needs a Jacobian, but the function has {}", obstacle));
  }
  const Rosenbrock& method = tableau.rosenbrock.value();
  const DType dtype = states[0].dtype();
  const Value width = cast(interval.end - interval.start, dtype) * field.direction();
  const Systems systems(field.body(), count_of(states));
  const Value start = time_at(interval, 0, dtype);
  const Linearization linear(systems, field.body(), field.arguments(start, states),
                             1 + count_of(states), width * method.gamma);

  // All states together are one packed state from here on.
  std::vector<Values> stages;
  const auto change = [&](const Weights& weights) {
    return systems.unpack(combine(weights, stages, 0));
  };
  const auto advanced = [&](const Weights& weights) {
    Values moved = change(weights);
    std::ranges::transform(states, moved, moved.begin(), plus);
    return moved;
  };
  for (size_t stage = 0; stage < method.time_weights.size(); ++stage) {
    const Values slopes = stage == 0 ? field(start, states)
                                     : field(time_at(interval, tableau.nodes[stage - 1], dtype),
                                             advanced(tableau.rows[stage - 1]));
    Value slope = systems.pack(slopes);
    if (method.time_weights[stage] != 0) {
      slope = slope + linear.by_time() * (width * method.time_weights[stage]);
    }
    const Value earlier = stage == 0 ? Value() : combine(method.couplings[stage - 1], stages, 0);
    const Value solved = linear.solve(plus(slope * width, earlier) * method.gamma);
    stages.push_back({where(equal(width, 0), 0, solved)});
  }

  Step step{advanced(tableau.solution), {}, change(tableau.error), {}};
  // The line through the step, plus s (1 - s) (first + s second) at the fraction s.
  const Values whole = change(tableau.solution);
  const Values first = change(method.bulges[0]);
  const Values second = change(method.bulges[1]);
  for (size_t i = 0; i < states.size(); ++i) {
    step.interpolants.push_back({states[i], whole[i] + first[i], second[i] - first[i], -second[i]});
  }

  // A fast variable is right at the end of a step of any length, but its cubic is not. The cubic's
  // defect, damped as the equation would damp it, is a second estimate of the error.
  constexpr double kProbe = 0.75;  // not the middle, where the leading error changes its sign
  Values point;
  Values tangents;
  for (const Polynomial& cubic : step.interpolants) {
    point.push_back(cubic[0] + (cubic[1] + (cubic[2] + cubic[3] * kProbe) * kProbe) * kProbe);
    tangents.push_back(cubic[1] + (cubic[2] * 2 + cubic[3] * (3 * kProbe)) * kProbe);
  }
  const Value slope = systems.pack(field(time_at(interval, kProbe, dtype), point));
  const Value defect = (systems.pack(tangents) - slope * width) * method.gamma;
  const Values misses = systems.unpack(linear.solve(defect));
  for (size_t i = 0; i < states.size(); ++i) {
    step.errors[i] = maximum(abs(step.errors[i]), abs(misses[i]));
  }
  return step;
}

}  // namespace loopfuse::ode
