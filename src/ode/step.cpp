#include "ode/step.h"

#include <limits>

namespace loopfuse::ode {

Value evaluate(const Polynomial& polynomial, Value fraction) {
  Value result = polynomial.back();
  for (int power = count_of(polynomial) - 2; power >= 0; --power) {
    result = result * cast(fraction, result.dtype()) + polynomial[power];
  }
  return result;
}

Value nudge(Value time, Operand side) {
  if (!side.value && side.number == 0) {
    return time;
  }
  // Just over half a spacing rounds to the neighbour. The floor serves for a time of zero.
  const bool is_single = time.dtype() == DType::Float32;
  const double unit = is_single ? 0x1p-24 : 0x1p-53;
  const double smallest =
      is_single ? std::numeric_limits<float>::min() : std::numeric_limits<double>::min();
  const Value distance = maximum(abs(detach(time)) * (unit * (1 + 2 * unit)), smallest);
  return time + distance * (side.value ? cast(side.value, time.dtype()) : side);
}

RungeKuttaStep::RungeKuttaStep(const BoundField& field, const Tableau& tableau, Value start,
                               Value end, Values states, const Values& slopes, Operand end_side)
    : field_(field), tableau_(tableau), end_(end), states_(std::move(states)), stages_{slopes} {
  const DType dtype = states_[0].dtype();
  width_ = cast(end - start, dtype) * field.direction();
  for (size_t stage = 0; stage < tableau.rows.size(); ++stage) {
    const double node = tableau.nodes[stage];
    const Value time = node == 1 ? nudge(cast(end, dtype), end_side) : start + (end - start) * node;
    stages_.push_back(field(time, advanced(tableau.rows[stage])));
  }
}

Value RungeKuttaStep::increment(const Weights& weights, int state) const {
  Value total;
  for (size_t stage = 0; stage < weights.size(); ++stage) {
    if (weights[stage] != 0) {
      total = plus(total, stages_[stage][state] * weights[stage]);
    }
  }
  // Adaptive methods take steps of no width to get a slope, whose derivative may be infinite.
  return tableau_.is_adaptive() ? where(equal(width_, 0), 0, total * width_) : total * width_;
}

Values RungeKuttaStep::advanced(const Weights& weights) const {
  Values result;
  for (int state = 0; state < count_of(states_); ++state) {
    result.push_back(states_[state] + increment(weights, state));
  }
  return result;
}

std::vector<Polynomial> RungeKuttaStep::interpolants(bool cubic) const {
  const bool evaluates = cubic && !tableau_.is_adaptive();
  const Values end_slopes = evaluates ? field_(end_, next_states()) : last_slopes();
  std::vector<Polynomial> result;
  for (int state = 0; state < count_of(states_); ++state) {
    // In terms of increments, so that a large state does not cancel.
    const Value whole = increment(tableau_.solution, state);
    const Value first = stages_[0][state] * width_;
    const Value last = end_slopes[state] * width_;
    if (tableau_.is_adaptive()) {
      const Value half = 16 * increment(tableau_.midpoint, state);
      result.push_back({states_[state], first, last - 4 * first - 5 * whole + half,
                        5 * first - 3 * last + 14 * whole - 2 * half,
                        2 * (last - first) - 8 * whole + half});
    } else if (cubic) {
      result.push_back(
          {states_[state], first, 3 * whole - 2 * first - last, first + last - 2 * whole});
    } else {
      result.push_back({states_[state], whole});
    }
  }
  return result;
}

}  // namespace loopfuse::ode
