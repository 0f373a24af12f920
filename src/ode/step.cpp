#include "ode/step.h"

#include <limits>

#include "ode/rosenbrock.h"

namespace loopfuse::ode {
namespace {

class ExplicitStep {
 public:
  ExplicitStep(const BoundField& field, const Tableau& tableau, const Interval& interval,
               Values states, const Values& slopes)
      : field_(field), tableau_(tableau), end_(interval.end), states_(std::move(states)) {
    const DType dtype = states_[0].dtype();
    width_ = cast(interval.end - interval.start, dtype) * field.direction();
    stages_ = {tableau.carries_slopes() ? slopes : field(time_at(interval, 0, dtype), states_)};
    for (size_t stage = 0; stage < tableau.rows.size(); ++stage) {
      const Value time = time_at(interval, tableau.nodes[stage], dtype);
      stages_.push_back(field(time, advanced(tableau.rows[stage])));
    }
  }

  [[nodiscard]] Step finish(bool cubic) const {
    Step step{advanced(tableau_.solution), stages_.back(), {}, {}};
    const Values end_slopes = cubic ? field_(end_, step.states) : step.slopes;
    for (int state = 0; state < count_of(states_); ++state) {
      step.interpolants.push_back(interpolant(state, end_slopes[state], cubic));
      if (tableau_.is_adaptive()) {
        step.errors.push_back(increment(tableau_.error, state));
      }
    }
    return step;
  }

 private:
  [[nodiscard]] Value increment(const Weights& weights, int state) const {
    const Value change = combine(weights, stages_, state) * width_;
    // Adaptive methods take steps of no width to get a slope, whose derivative may be infinite.
    return tableau_.is_adaptive() ? where(equal(width_, 0), 0, change) : change;
  }

  [[nodiscard]] Values advanced(const Weights& weights) const {
    Values result;
    for (int state = 0; state < count_of(states_); ++state) {
      result.push_back(states_[state] + increment(weights, state));
    }
    return result;
  }

  /// In terms of increments, so that a large state does not cancel.
  [[nodiscard]] Polynomial interpolant(int state, Value end_slope, bool cubic) const {
    const Value whole = increment(tableau_.solution, state);
    const Value first = stages_[0][state] * width_;
    const Value last = end_slope * width_;
    if (tableau_.is_adaptive()) {
      const Value half = 16 * increment(tableau_.midpoint, state);
      return {states_[state], first, last - 4 * first - 5 * whole + half,
              5 * first - 3 * last + 14 * whole - 2 * half, 2 * (last - first) - 8 * whole + half};
    }
    if (cubic) {
      return {states_[state], first, 3 * whole - 2 * first - last, first + last - 2 * whole};
    }
    return {states_[state], whole};
  }

  const BoundField& field_;
  const Tableau& tableau_;
  Value end_;
  Value width_;  // negative for a solve back in time
  Values states_;
  std::vector<Values> stages_;
};

}  // namespace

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

Value time_at(const Interval& interval, double node, DType dtype) {
  if (node == 0 || node == 1) {
    return node == 0 ? nudge(cast(interval.start, dtype), interval.start_side)
                     : nudge(cast(interval.end, dtype), interval.end_side);
  }
  return interval.start + (interval.end - interval.start) * node;
}

Value combine(const Weights& weights, const std::vector<Values>& stages, int state) {
  Value total;
  for (size_t stage = 0; stage < weights.size(); ++stage) {
    if (weights[stage] != 0) {
      total = plus(total, stages[stage][state] * weights[stage]);
    }
  }
  return total;
}

Step take_step(const BoundField& field, const Tableau& tableau, const Interval& interval,
               const Values& states, const Values& slopes, bool cubic) {
  if (!tableau.is_explicit()) {
    return rosenbrock_step(field, tableau, interval, states);
  }
  return ExplicitStep(field, tableau, interval, states, slopes).finish(cubic);
}

}  // namespace loopfuse::ode
