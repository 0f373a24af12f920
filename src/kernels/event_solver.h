#pragma once

#include "kernels/event_tick.h"

// Advances any dynamics by the Dormand-Prince 5(4) pair. A neuron is always inside a step taken
// ahead of time, whose dense output gives its state at an arrival and shows its crossings.
namespace lf {

template <class Model>
class SolverFlow {
  static constexpr int N = Model::kStates;
  static constexpr int P = Model::kParameters;
  static constexpr double kFewestTicks = 16;   // in a step: a shorter one is too coarsely rounded
  static constexpr double kEasyTicks = 1e6;    // in a step: far more than chatter at a pole allows
  static constexpr int kMostStrain = 500'000;  // several times a blow-up's at the least rtol

 public:
  /// The state, then the step to try next. With both, backward retraces the very same steps.
  static constexpr int kRecorded = N + 1;

  /// The step that starts at `clock`.
  struct Track : Step<Model> {
    double clock;
    double wake;
    /// If the step is a divided tick, how many it has. `dense[0]` is then the state at its end.
    int pieces;
    /// The steps and pieces since it divided a tick, or zero once a step is easy again. A blow-up
    /// passes, but a neuron that stays this stiff would never get anywhere.
    int strain;
  };

  struct System {};

  static void begin(Track& track, const Limits& limits) { track.proposal() = 1e-3 * limits.t_end; }
  static void prepare(System& /*system*/, Point /*at*/) {}

  LF_INLINE void advance(Track& track, const System& /*system*/, double time) {
    if (track.pieces != 0) [[unlikely]] {
      copy<N>(track.x, track.dense[0]);
    } else {
      track.interpolate((time - track.clock) / track.length, track.x);
    }
    track.clock = time;
  }

  /// Takes a step, and returns its end or the first time within it that a condition changes sign.
  [[gnu::noinline]] static double plan(Track& track, const System& /*system*/, const double* p,
                                       const double* /*conditions*/, const Limits& limits) {
    if (track.clock >= limits.t_end) {
      return kNever;
    }
    const double tick = next_tick(track.clock) - track.clock;
    if (track.strain != 0 && ++track.strain > kMostStrain) {
      return kFailed;
    }
    track.pieces = 0;
    for (int doubts = 0;;) {
      const double end = smaller(later(track.clock, larger(track.proposal(), tick)), limits.t_end);
      track.length = end - track.clock;
      const double fraction = track.attempt(p, limits, doubts);
      if (fraction != kRejected) {
        track.strain = track.length > kEasyTicks * tick ? 0 : track.strain;
        return fraction == 1 ? end : approach_crossing(track, fraction, end, p, limits);
      }
      if (track.length <= kFewestTicks * tick) {
        return divide_tick(track, p, limits);
      }
    }
  }

  /// Takes the adjoint in `sink.x`, and its `drift`, from `end` back to `begin`, when the record
  /// was `at.x`.
  static bool pull_back(Point at, double begin, double end, const Population& population, Sink sink,
                        double& drift) {
    Track first;
    first.clock = begin;
    first.strain = 0;
    copy<kRecorded>(first.x, at.x);
    first.wake = plan(first, {}, at.p, nullptr, population.limits);
    return Retrace{at.p, population.limits, sink, drift, end - begin}.run(first, end);
  }

 private:
  /// If rounding its time would spoil the state, stops short of it, to meet it in a divided tick.
  static double approach_crossing(Track& track, double fraction, double end, const double* p,
                                  const Limits& limits) {
    const double crossing = smaller(end, later(track.clock, fraction * track.length));
    const double tick = next_tick(crossing) - crossing;
    if (!track.moves_within(tick, limits)) {
      return crossing;
    }
    return crossing - tick > track.clock ? crossing - tick : divide_tick(track, p, limits);
  }

  [[gnu::noinline]] static double divide_tick(Track& track, const double* p, const Limits& limits) {
    const double end = smaller(next_tick(track.clock), limits.t_end);
    track.length = end - track.clock;
    track.proposal() = kFewestTicks * track.length;
    Tick<Model> tick(track.x, track.length, p, limits);
    do {
      ++track.pieces;
      if (++track.strain > kMostStrain || !tick.move_on()) {
        return kFailed;
      }
    } while (!tick.is_over());
    copy<N>(track.dense[0], tick.end());
    return end;
  }

  /// Repeats the steps between two events, and solves the adjoint equation back along them.
  struct Retrace {
    const double* p;
    const Limits& limits;
    Sink sink;
    double& drift;
    double span;  // the time between the events
    double proposal = kNever;

    static constexpr double kVanished = 1e-200;
    /// A state races if, at its present rate, it would cover this many times its size in the span.
    static constexpr double kRacingPace = 1e3;

    enum class Outcome { Done, TooLong, Failed };

    /// Halves a long silence until its steps fit in a fixed buffer.
    bool run(const Track& first, double end) {
      if (const Outcome outcome = run_buffered(first, end); outcome != Outcome::TooLong) {
        return outcome == Outcome::Done;
      }
      Track middle = first;
      do {
        move_on(middle);
      } while (middle.wake < (first.clock + end) / 2);
      return run(middle, end) && run(first, middle.clock);
    }

    void move_on(Track& track) const {
      advance(track, {}, track.wake);
      track.wake = plan(track, {}, p, nullptr, limits);
    }

    [[gnu::noinline]] Outcome run_buffered(const Track& first, double end) {
      constexpr int kCapacity = 2 + 65536 / sizeof(Track);
      Track steps[kCapacity];
      steps[0] = first;
      int last = 0;
      for (; steps[last].wake < end; ++last) {
        if (last + 1 == kCapacity) {
          return Outcome::TooLong;
        }
        steps[last + 1] = steps[last];
        move_on(steps[last + 1]);
      }
      for (; last >= 0; --last) {
        if (!(steps[last].wake >= end) || !cross_track(steps[last], end)) {
          return Outcome::Failed;
        }
        end = steps[last].clock;
      }
      return Outcome::Done;
    }

    bool cross_track(const Track& track, double end) {
      if (track.pieces == 0) {
        return cross(track, end - track.clock);
      }
      return cross_pieces({track.x, track.length, p, limits}, track.pieces);
    }

    /// The next `count` pieces of a tick, from last to first. Halving needs no buffer.
    bool cross_pieces(const Tick<Model>& tick, int count) {
      Tick<Model> middle = tick;
      for (int i = 0; i < (count + 1) / 2; ++i) {
        middle.move_on();
      }
      if (count == 1) {
        return cross(middle.piece(), middle.covered());
      }
      return cross_pieces(middle, count / 2) && cross_pieces(tick, (count + 1) / 2);
    }

    /// The adjoint of a racing state is tiny, too tiny for the error control, and yet it counts in
    /// full once the state is slow again. The drift gives it exactly. Elsewhere the drift follows
    /// the adjoint, so that the solver's noise at rest is not carried back through a long silence.
    void reconcile_drift(const double* x) {
      double rates[N];
      finite_rates<Model>({x, p}, rates);
      const int fastest = largest_of<N>(rates);
      const double size = tolerance(limits, x[fastest]) / limits.rtol;
      const bool is_racing = magnitude(rates[fastest]) * span > kRacingPace * size;
      if (is_racing) {
        sink.x[fastest] = 0;
        sink.x[fastest] = (drift - dot<N>(sink.x, rates)) / rates[fastest];
      } else {
        drift = dot<N>(sink.x, rates);
      }
    }

    /// The adjoint needs its own error control: at rest the state allows any step, but it does not.
    bool cross(const Step<Model>& forward, double left) {
      // Without the second test, rounding errors would keep the steps short through any silence.
      while (left > 0 && !(total_magnitude<N>(sink.x) < kVanished)) {
        const double h = smaller(proposal, left);
        double parameters[P + 1] = {};
        const Attempt<N> step(sink.x, h, [&](int stage, const double* adjoint, double* rate) {
          double x[N];
          double pushed[N] = {};
          double change[P + 1] = {};
          forward.interpolate((left - DormandPrince::kNodes[stage] * h) / forward.length, x);
          Model::dynamics_vjp({x, p}, adjoint, {pushed, change});
          copy<N>(rate, pushed);
          const double weight = h * DormandPrince::kRows[DormandPrince::kStages - 1][stage];
          LF_UNROLL
          for (int k = 0; k < P; ++k) {
            parameters[k] = multiply_add(weight, change[k], parameters[k]);
          }
        });
        const double error = adjoint_error(step, h);
        if (error > 1 || h < left) {
          proposal = h * step_factor(error);
        }
        if (error <= 1) {
          copy<N>(sink.x, step.end);
          for (int k = 0; k < P; ++k) {
            sink.p[k] += parameters[k];
          }
          left -= h;
        } else if (h <= kRounding * left) {
          return !all_finite<N>(sink.x);  // a NaN from the loss is passed on, as autograd would
        }
      }
      reconcile_drift(forward.x);
      return true;
    }

    /// Relative, since the scale of the loss is arbitrary.
    [[nodiscard]] double adjoint_error(const Attempt<N>& step, double h) const {
      double largest = kVanished;
      for (int i = 0; i < N; ++i) {
        largest = larger(largest, magnitude(sink.x[i]));
      }
      double error = 0;
      for (int i = 0; i < N; ++i) {
        const double estimate = magnitude(h * step.blend(DormandPrince::kError, i));
        error = worse(error, estimate / (limits.rtol * (magnitude(sink.x[i]) + 0.1 * largest)));
      }
      return error;
    }
  };
};

}  // namespace lf
