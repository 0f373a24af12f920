#pragma once

#include "ode/field.h"
#include "ode/tableau.h"

namespace loopfuse::ode {

/// The coefficients of a polynomial in the fraction of a step, from the constant one up.
using Polynomial = Values;

Value evaluate(const Polynomial& polynomial, Value fraction);

/// The neighbouring number above `time` for a `side` of 1, below it for -1, or itself for 0. A
/// field that jumps at the edge of a step is thereby read inside the step.
Value nudge(Value time, Operand side);

/// One Runge-Kutta step, added to the graph of its arguments.
class RungeKuttaStep {
 public:
  /// `slopes` is the first stage. Stages at the end of the step are nudged to `end_side`.
  RungeKuttaStep(const BoundField& field, const Tableau& tableau, Value start, Value end,
                 Values states, const Values& slopes, Operand end_side);

  [[nodiscard]] Values next_states() const { return advanced(tableau_.solution); }
  [[nodiscard]] const Values& last_slopes() const { return stages_.back(); }
  [[nodiscard]] Value error(int state) const { return increment(tableau_.error, state); }

  /// The dense output of each state: a quartic for an adaptive method, and otherwise a line or,
  /// if `cubic`, a Hermite cubic, which costs one more evaluation.
  [[nodiscard]] std::vector<Polynomial> interpolants(bool cubic) const;

 private:
  [[nodiscard]] Value increment(const Weights& weights, int state) const;
  [[nodiscard]] Values advanced(const Weights& weights) const;

  const BoundField& field_;
  const Tableau& tableau_;
  Value end_;
  Value width_;  // negative for a solve back in time
  Values states_;
  std::vector<Values> stages_;
};

}  // namespace loopfuse::ode
