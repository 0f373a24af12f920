#pragma once

#include "ode/function.h"

namespace loopfuse::ode {

/// A function of time and a tuple of states, as a graph to copy into a solver's loop.
struct Field {
  /// Has no carries. Its inputs are the time, the states, then the parameters.
  Loop body;
  int states = 0;
  /// Whether `body` describes one batch row, which then takes steps of its own.
  bool per_row = false;
  /// For each of the first states, if they stand for complex ones: the axis of their two parts.
  std::vector<int> part_axes = {};

  /// That of the states.
  [[nodiscard]] DType dtype() const { return body.graph[body.inputs[1].node].dtype; }
  [[nodiscard]] DType time_dtype() const { return body.graph[body.inputs[0].node].dtype; }
  [[nodiscard]] std::span<const Port> state_ports() const {
    return std::span(body.inputs).subspan(1, states);
  }
  [[nodiscard]] std::span<const Port> parameter_ports() const {
    return std::span(body.inputs).subspan(1 + states);
  }

  /// Adds inputs like its parameters to a solver's loop.
  Values add_parameters(Loop& loop) const;
};

/// From a step that carries the time and the states, as the inputs `arguments`. The next values of
/// the carries `results` become the field's, and all other inputs its parameters.
/// With `per_row`, throws Unsupported unless rows are independent.
Field make_field(const Loop& step, const std::vector<int>& arguments,
                 const std::vector<int>& results, bool per_row, std::vector<int> part_axes);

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
  [[nodiscard]] const Loop& body() const { return field_.body; }
  /// The inputs of `body`.
  [[nodiscard]] Values arguments(Value time, const Values& states) const;
  Values operator()(Value time, const Values& states) const {
    return call(body(), arguments(time, states));
  }

 private:
  const Field& field_;
  Value direction_;
  Values parameters_;
};

}  // namespace loopfuse::ode
