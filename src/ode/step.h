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

/// Where a step begins and ends.
struct Interval {
  Value start;
  Value end;
  Operand start_side = 0;  // to which stages at those times are nudged
  Operand end_side = 0;
};

/// One step of a method, with an entry for each state.
struct Step {
  Values states;
  Values slopes;  // for the next step, if the method carries them
  Values errors;  // if the method is adaptive
  std::vector<Polynomial> interpolants;
};

/// The time of a stage that lies at `node` in the step.
Value time_at(const Interval& interval, double node, DType dtype);

/// The weighted sum of one state's stages. Empty if all weights are zero.
Value combine(const Weights& weights, const std::vector<Values>& stages, int state);

/// Adds a step to the graph of its arguments. `slopes` is its first stage, if the method carries
/// it.
///
/// An explicit adaptive method is interpolated by a quartic. One with fixed steps has a line or, if
/// `cubic`, a Hermite cubic, which costs one more evaluation.
Step take_step(const BoundField& field, const Tableau& tableau, const Interval& interval,
               const Values& states, const Values& slopes, bool cubic);

}  // namespace loopfuse::ode
