#pragma once

#include "autodiff/activity.h"

namespace loopfuse::ode {

/// A function of time and a tuple of states, as a graph to copy into a solver's loop.
struct Field {
  /// Has no carries. Its inputs are the time, the states, then the parameters.
  Loop body;
  int states = 0;
  /// Whether `body` describes one batch row, which then takes steps of its own.
  bool per_row = false;

  [[nodiscard]] DType dtype() const { return body.graph[body.inputs[0].node].dtype; }
  [[nodiscard]] std::span<const Port> state_ports() const {
    return std::span(body.inputs).subspan(1, states);
  }
  [[nodiscard]] std::span<const Port> parameter_ports() const {
    return std::span(body.inputs).subspan(1 + states);
  }
};

/// From a step that carries the time and the states, as the inputs `arguments`. Its other inputs
/// become the parameters, and the next values of the `results`, which are among the arguments,
/// become the field's. With `per_row`, throws Unsupported unless rows are independent.
Field make_field(const Loop& step, const std::vector<int>& arguments,
                 const std::vector<int>& results, bool per_row);

/// The field of the adjoint method. Its states are the field's, their adjoints, the time's
/// gradient, then the gradients of the `wanted` parameters.
Field adjoint_field(const Field& field, const PortSet& wanted);

/// A field inside a solver's loop. Solvers only run forwards: for a solve back in time,
/// `direction` is -1 and their clock is the user's negated.
class BoundField {
 public:
  /// Adds the parameters to the loop's inputs.
  BoundField(const Field& field, Loop& loop, Value direction);

  [[nodiscard]] Value direction() const { return direction_; }
  Values operator()(Value time, const Values& states) const;

 private:
  const Field& field_;
  Value direction_;
  Values parameters_;
};

}  // namespace loopfuse::ode
