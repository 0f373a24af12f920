#pragma once

#include "ode/step.h"

namespace loopfuse::ode {

/// What a solver's loop writes at each step.
enum class Output : uint8_t {
  Nothing,
  States,
  Polynomials,  // for each state, (lanes, coefficients, elements of a lane)
};

/// Adds inputs and outputs to a solver's loop. A lane is what shares one clock: a batch row if the
/// field is `per_row`, and otherwise the whole batch.
class SolverPorts {
 public:
  SolverPorts(Loop& loop, const Field& field) : loop_(loop), field_(field) {}

  /// An input whose first axis runs over lanes.
  Value per_lane(DType dtype, Shape shape, Level level = Level::Shared);
  /// One input shaped like each state.
  Values like_states();
  /// An input of shape (lanes, count), as separate numbers.
  Values numbers(DType dtype, int count, Level level = Level::Shared);

  Values carry(const Values& initial);
  void set_next(const Values& states, const Values& next);
  /// The values of carries after the last step.
  Values finals(const Values& states);

  /// Outputs whose first axis runs over lanes.
  void write(const Values& values, Level level);
  void write_numbers(const Values& numbers, Level level);
  void write_polynomials(const std::vector<Polynomial>& polynomials);

 private:
  [[nodiscard]] int row_axis() const { return field_.per_row ? 0 : -1; }

  Loop& loop_;
  const Field& field_;
};

/// One entry of the last axis, where the others have extent one.
Value entry(Value numbers, int position);

}  // namespace loopfuse::ode
