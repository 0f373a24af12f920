#pragma once

#include "kernels/dormand_prince.h"
#include "kernels/event_math.h"

// Advances any dynamics by the Dormand-Prince 5(4) pair. A neuron is always inside a step taken
// ahead of time, whose dense output gives its state at an arrival and shows its crossings.
namespace lf {

/// One attempt at a step of N equations.
template <int N>
struct Attempt {
  double rates[DormandPrince::kStages][N];
  double end[N];

  /// `rate(stage, x, result)` evaluates the right-hand side.
  template <class Rate>
  [[gnu::always_inline]] Attempt(const double* x, double length, Rate rate) {
    LF_UNROLL
    for (int stage = 0; stage < DormandPrince::kStages; ++stage) {
      LF_UNROLL
      for (int i = 0; i < N; ++i) {
        end[i] = multiply_add(length, blend(DormandPrince::kRows[stage], i), x[i]);
      }
      rate(stage, end, rates[stage]);
    }
  }

  [[gnu::always_inline]] double blend(const double* weights, int i) const {
    double sum = 0;
    LF_UNROLL
    for (int stage = 0; stage < DormandPrince::kStages; ++stage) {
      sum = weights[stage] != 0 ? multiply_add(weights[stage], rates[stage][i], sum) : sum;
    }
    return sum;
  }
};

/// The larger of two errors, where NaN counts as infinite.
LF_INLINE double worse(double so_far, double error) {
  return error < kNever ? larger(so_far, error) : kNever;
}

/// By how much to scale a step whose error was that multiple of the tolerance.
LF_INLINE double step_factor(double error) {
  return error < 1e-5 ? 8 : larger(0.1, 0.8 * __builtin_powf(static_cast<float>(error), -0.2F));
}

/// A condition over one step, as a polynomial in the fraction of the step.
struct Quartic {
  double c[5];

  /// From its values at 0, 1/4, 1/2, 3/4 and 1, by forward differences.
  static Quartic through(const double* values) {
    const double d1 = values[1] - values[0];
    const double d2 = values[2] - values[1] - d1;
    const double d3 = values[3] - values[2] - d1 - 2 * d2;
    const double d4 = values[4] - values[3] - d1 - 3 * (d2 + d3);
    return {{values[0], 4 * d1 - 2 * d2 + 4.0 / 3 * d3 - d4, 8 * (d2 - d3) + 22.0 / 3 * d4,
             32.0 / 3 * d3 - 16 * d4, 32.0 / 3 * d4}};
  }

  [[nodiscard]] double at(double s) const {
    return c[0] + s * (c[1] + s * (c[2] + s * (c[3] + s * c[4])));
  }

  [[nodiscard]] double travel() const {
    return magnitude(c[1]) + magnitude(c[2]) + magnitude(c[3]) + magnitude(c[4]);
  }

  /// Where it first changes sign, overshooting by at most `slack`; or 1.
  [[nodiscard]] double first_crossing(double slack) const {
    const double side = c[0] < 0 ? 1 : -1;
    const double bend = 2 * magnitude(c[2]) + 6 * magnitude(c[3]) + 12 * magnitude(c[4]);
    double s = 0;
    while (s < 1) {
      const double gap = slack - side * at(s);
      if (gap < slack / 2) {
        return s;
      }
      const double slope = c[1] + s * (2 * c[2] + s * (3 * c[3] + s * 4 * c[4]));
      s = later(s, safe_step(gap, side * slope, bend));
    }
    return 1;
  }
};

template <class Model>
class SolverFlow {
  static constexpr int N = Model::kStates;
  static constexpr int C = Model::kConditions;
  static constexpr int P = Model::kParameters;
  static constexpr int kMostDoubts = 8;

 public:
  /// The state, then the step to try next. With both, backward retraces the very same steps.
  static constexpr int kRecorded = N + 1;

  struct Track {
    double clock;
    double wake;
    double x[kRecorded];
    double length;  // of the step that starts at `clock`
    double dense[4][N];
  };

  struct System {};

  static void begin(Track& track, const Limits& limits) { track.x[N] = 1e-3 * limits.t_end; }
  static void prepare(System& /*system*/, Point /*at*/) {}

  LF_INLINE void advance(Track& track, const System& /*system*/, double time) {
    interpolate(track, (time - track.clock) / track.length, track.x);
    track.clock = time;
  }

  /// Takes a step, and returns its end or the first time within it that a condition changes sign.
  [[gnu::noinline]] static double plan(Track& track, const System& /*system*/, const double* p,
                                       const double* /*conditions*/, const Limits& limits) {
    if (track.clock >= limits.t_end) {
      return kNever;
    }
    double& proposal = track.x[N];
    for (int doubts = 0;;) {
      const double end = smaller(later(track.clock, proposal), limits.t_end);
      track.length = end - track.clock;
      Quartic fits[C];
      double error = try_step(track, p, limits);
      if (error <= 1) {
        error = worse(error, fit_conditions(track, p, limits, fits));
      }
      proposal = track.length * step_factor(error);
      if (error <= 1) {
        const double fraction = first_crossing(track, p, fits);
        if (!(fraction < 1)) {
          return end;
        }
        if (++doubts > kMostDoubts || !crosses_against_flow(track, p, fraction)) {
          return smaller(end, later(track.clock, fraction * track.length));
        }
        proposal = track.length / 4;
      } else if (track.length <= 4 * kRounding * track.clock + 1e-200) {
        return kFailed;
      }
    }
  }

  /// Takes the adjoint in `sink.x` from `end` back to `begin`, when the record was `at.x`.
  static bool pull_back(Point at, double begin, double end, const Population& population,
                        Sink sink) {
    Track first;
    first.clock = begin;
    copy<kRecorded>(first.x, at.x);
    first.wake = plan(first, {}, at.p, nullptr, population.limits);
    return Retrace{at.p, population.limits, sink}.run(first, end);
  }

 private:
  LF_INLINE void interpolate(const Track& track, double s, double* x) {
    const auto& d = track.dense;
    LF_UNROLL
    for (int i = 0; i < N; ++i) {
      x[i] = track.x[i] + s * (d[0][i] + (1 - s) * (d[1][i] + s * (d[2][i] + (1 - s) * d[3][i])));
    }
  }

  /// Fills in the dense output, and returns the error as a multiple of the tolerance.
  LF_INLINE double try_step(Track& track, const double* p, const Limits& limits) {
    const double h = track.length;
    const Attempt<N> step(track.x, h, [p](int /*stage*/, const double* x, double* rate) {
      Model::dynamics({x, p}, rate);
    });
    double error = 0;
    LF_UNROLL
    for (int i = 0; i < N; ++i) {
      const double size = smaller(magnitude(track.x[i]), magnitude(step.end[i]));
      const double estimate = magnitude(h * step.blend(DormandPrince::kError, i));
      error = worse(error, estimate / (limits.atol + limits.rtol * size));
      const double change = h * step.blend(DormandPrince::kRows[DormandPrince::kStages - 1], i);
      track.dense[0][i] = change;
      track.dense[1][i] = h * step.rates[0][i] - change;
      track.dense[2][i] =
          change - h * step.rates[DormandPrince::kStages - 1][i] - track.dense[1][i];
      track.dense[3][i] = h * step.blend(DormandPrince::kDense, i);
    }
    return error;
  }

  LF_INLINE void conditions_at(const Track& track, const double* p, double s, double* values) {
    double x[N];
    interpolate(track, s, x);
    Model::conditions({x, p}, values);
    for (int c = 0; c < C; ++c) {
      values[c] = larger(-1e100, smaller(1e100, values[c]));  // a threshold may be infinite
    }
  }

  /// An affine condition of the dense output is a quartic. Any other must be close to one, or the
  /// step is too long: the result is the misfit, as a multiple of the tolerance.
  LF_INLINE double fit_conditions(const Track& track, const double* p, const Limits& limits,
                                  Quartic* fits) {
    double values[C][5];
    double now[C];
    LF_UNROLL
    for (int point = 0; point < 5; ++point) {
      conditions_at(track, p, point / 4.0, now);
      for (int c = 0; c < C; ++c) {
        values[c][point] = now[c];
      }
    }
    double error = 0;
    for (int c = 0; c < C; ++c) {
      fits[c] = Quartic::through(values[c]);
      error = fits[c].travel() < kNever ? error : kNever;
    }
    if constexpr (!Model::kAffineConditions) {
      constexpr double kProbes[] = {0.0901699, 0.618034, 0.9098301};  // in step with no period
      for (const double s : kProbes) {
        conditions_at(track, p, s, now);
        for (int c = 0; c < C; ++c) {
          const double clearance = larger(0, magnitude(fits[c].c[0]) - fits[c].travel());
          const double allowed = limits.atol + limits.rtol * (fits[c].travel() + 100 * clearance);
          error = worse(error, magnitude(now[c] - fits[c].at(s)) / allowed);
        }
      }
    }
    return error;
  }

  LF_INLINE double first_crossing(const Track& track, const double* p, const Quartic* fits) {
    double fraction = 1;
    for (int c = 0; c < C; ++c) {
      const double travel = fits[c].travel();
      if (travel > 0 && travel >= magnitude(fits[c].c[0])) {
        double normal[N];
        condition_normal<Model>({track.x, p}, c, normal);
        const double scale = larger(dot_of_magnitudes<N>(normal, track.x), travel);
        fraction = smaller(fraction, fits[c].first_crossing(8 * kRounding * scale));
      }
    }
    return fraction;
  }

  /// A state far below `atol` allows unstable steps, whose dense output swings across borders.
  static bool crosses_against_flow(const Track& track, const double* p, double fraction) {
    double x[N];
    double values[C];
    interpolate(track, fraction, x);
    Model::conditions({x, p}, values);
    for (int c = C - Model::kBorders; c < C; ++c) {
      if (values[c] >= 0 && slope_of<Model>(c, {x, p}) <= 0) {
        return true;
      }
    }
    return false;
  }

  /// Repeats the steps between two events, and solves the adjoint equation back along them.
  struct Retrace {
    const double* p;
    const Limits& limits;
    Sink sink;
    double proposal = kNever;

    static constexpr double kVanished = 1e-200;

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
        if (!(steps[last].wake >= end) || !cross(steps[last], end - steps[last].clock)) {
          return Outcome::Failed;
        }
        end = steps[last].clock;
      }
      return Outcome::Done;
    }

    /// The adjoint needs its own error control: at rest the state allows any step, but it does not.
    bool cross(const Track& track, double left) {
      // Without the second test, rounding errors would keep the steps short through any silence.
      while (left > 0 && !(total_magnitude<N>(sink.x) < kVanished)) {
        const double h = smaller(proposal, left);
        double parameters[P + 1] = {};
        const Attempt<N> step(sink.x, h, [&](int stage, const double* adjoint, double* rate) {
          double x[N];
          double pushed[N] = {};
          double change[P + 1] = {};
          interpolate(track, (left - DormandPrince::kNodes[stage] * h) / track.length, x);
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
