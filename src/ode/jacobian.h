#pragma once

#include "ode/field.h"

namespace loopfuse::ode {

/// A field's states as independent systems of equations: one for each position along the axes that
/// the field never mixes.
class Systems {
 public:
  /// Throws Unsupported if they are too large for dense matrices.
  Systems(const Loop& body, int states);

  /// As (systems, variables, 1).
  [[nodiscard]] Value pack(const Values& states) const;
  [[nodiscard]] Values unpack(Value columns) const;

  /// The derivatives of `function`, which is like the field's body, as (systems, variables,
  /// variables + 1). The last column is that by time.
  [[nodiscard]] Value jacobian(const Loop& function, const Values& arguments) const;

  [[nodiscard]] int64_t variables() const { return variables_; }

 private:
  struct Part {
    Ints order;     // of the state's axes, with those between systems first
    Shape shape;    // in that order
    int64_t start;  // among the variables
    int64_t count;
  };

  /// From each state with a first axis of `columns`.
  [[nodiscard]] Value pack_columns(const Values& states, int64_t columns) const;

  std::vector<Part> parts_;
  int batch_axes_ = 0;
  int64_t count_ = 1;
  int64_t variables_ = 0;
};

/// The same function, but forward mode gives the derivative of its values, whatever `detach` and
/// the user's own backward say. Gradients of that derivative still respect them.
Loop looking_through(const Loop& function);

/// Whether that changes the derivative by the first `moving` inputs.
bool hides_derivatives(const Loop& function, int moving);

}  // namespace loopfuse::ode
