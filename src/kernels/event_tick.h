#pragma once

#include "kernels/event_step.h"

// A state that blows up in finite time covers the last of its way to the threshold in less than a
// tick, the gap between two neighbouring times of a float64. No other event can fall within a tick,
// so the neuron goes through it alone, in pieces whose lengths are never added to the clock.
namespace lf {

/// The end of the tick that begins at `time`. Those near zero are still long enough to divide.
LF_INLINE double next_tick(double time) { return later(time, 1e-50); }

template <class Model>
class Tick {
  static constexpr int N = Model::kStates;
  static constexpr int C = Model::kConditions;
  static constexpr double kShortestPiece = 1e-300;
  static constexpr double kLeapingRate = 1e100;  // beyond any model's, yet far from overflow

 public:
  Tick(const double* x, double length, const double* p, const Limits& limits)
      : p_(p), limits_(&limits), left_(length), below_(negative_conditions(x)) {
    copy<N>(end_, x);
    piece_.proposal() = length;
  }

  /// Takes one more piece. False if none is short enough.
  [[gnu::noinline]] bool move_on() {
    copy<N>(piece_.x, end_);
    if (leap()) {
      covered_ = 0;
      return true;
    }
    for (int doubts = 0; piece_.proposal() >= kShortestPiece;) {
      piece_.length = smaller(piece_.proposal(), left_);
      if (const double fraction = piece_.attempt(p_, *limits_, doubts); fraction != kRejected) {
        piece_.interpolate(fraction, end_);
        covered_ = fraction * piece_.length;
        left_ -= covered_;
        return true;
      }
    }
    return false;
  }

  /// A crossing ends it early, so that the event sees the state that crossed.
  [[nodiscard]] bool is_over() const { return left_ <= 0 || negative_conditions(end_) != below_; }

  [[nodiscard]] const Step<Model>& piece() const { return piece_; }
  /// How much of the latest piece was used: none of a leap.
  [[nodiscard]] double covered() const { return covered_; }
  [[nodiscard]] const double* end() const { return end_; }

 private:
  [[nodiscard]] unsigned negative_conditions(const double* x) const {
    double values[C];
    return lf::negative_conditions<Model>({x, p_}, values);
  }

  /// An exponential may overflow before the threshold. So a state that is absurdly fast, and still
  /// gaining speed, goes straight to its next crossing if the others have no time to move.
  bool leap() {
    double rates[N];
    finite_rates<Model>({end_, p_}, rates);
    const int fastest = largest_of<N>(rates);
    const double rate = rates[fastest];
    if (!(magnitude(rate) > kLeapingRate)) {
      return false;
    }
    double landing[N];
    copy<N>(landing, end_);
    if (!seek_crossing(landing, fastest, rate * left_)) {
      return false;
    }
    double last_rates[N];
    Model::dynamics({landing, p_}, last_rates);
    const double duration = (landing[fastest] - end_[fastest]) / rate;
    for (int i = 0; i < N; ++i) {
      const double drift = (magnitude(rates[i]) + magnitude(last_rates[i])) * duration;
      const bool allows =
          i == fastest ? last_rates[i] / rate >= 1 : drift <= tolerance(*limits_, end_[i]);
      if (!allows) {
        return false;
      }
    }
    copy<N>(end_, landing);
    return true;
  }

  /// Moves one state of `x`, by at most `reach`, to just past the first change of a condition.
  bool seek_crossing(double* x, int state, double reach) const {
    const double start = x[state];
    const auto has_crossed = [&](double distance) {
      x[state] = start + distance;
      return negative_conditions(x) != below_;
    };
    double short_of = 0;
    double past = __builtin_copysign(tolerance(*limits_, start), reach);
    while (!has_crossed(past)) {
      short_of = past;
      past *= 2;
      if (!(magnitude(past) < magnitude(reach))) {
        return false;
      }
    }
    for (int bit = 0; bit < __DBL_MANT_DIG__; ++bit) {
      const double middle = (short_of + past) / 2;
      (has_crossed(middle) ? past : short_of) = middle;
    }
    return has_crossed(past);
  }

  const double* p_;
  const Limits* limits_;
  double left_;
  unsigned below_;
  Step<Model> piece_;
  double covered_ = 0;
  double end_[N];
};

}  // namespace lf
