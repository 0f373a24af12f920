#pragma once

#include "kernels/dormand_prince.h"
#include "kernels/event_math.h"

// One step of the Dormand-Prince 5(4) pair, with its dense output and its crossings.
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
    const double unit = larger(1, travel());  // so that no square overflows
    double s = 0;
    while (s < 1) {
      const double gap = slack - side * at(s);
      if (gap < slack / 2) {
        return s;
      }
      const double slope = c[1] + s * (2 * c[2] + s * (3 * c[3] + s * 4 * c[4]));
      s = later(s, safe_step(gap / unit, side * slope / unit, bend / unit));
    }
    return 1;
  }
};

LF_INLINE double tolerance(const Limits& limits, double state) {
  return limits.atol + limits.rtol * magnitude(state);
}

/// In the place of the fraction of a step that is good.
constexpr double kRejected = -1;

template <class Model>
struct Step {
  static constexpr int N = Model::kStates;
  static constexpr int C = Model::kConditions;
  static constexpr int kMostDoubts = 8;

  double x[N + 1];  // the state as the step begins, then the length to try next
  double length;
  double dense[4][N];

  double& proposal() { return x[N]; }

  /// Tries a step of `length`. Returns the fraction at which a condition first changes sign, or 1,
  /// or kRejected. `doubts` counts the crossings that earlier tries did not believe.
  [[gnu::always_inline]] double attempt(const double* p, const Limits& limits, int& doubts) {
    Quartic fits[C];
    double error = try_step(p, limits);
    if (error <= 1) {
      error = worse(error, fit_conditions(p, limits, fits));
    }
    proposal() = length * step_factor(error);
    if (error > 1) {
      return kRejected;
    }
    const double fraction = first_crossing(p, fits);
    if (!(fraction < 1)) {
      return 1;
    }
    if (++doubts > kMostDoubts || !crosses_against_flow(p, fraction)) {
      return fraction;
    }
    proposal() = length / 4;
    return kRejected;
  }

  [[gnu::always_inline]] void interpolate(double s, double* state) const {
    const auto& d = dense;
    LF_UNROLL
    for (int i = 0; i < N; ++i) {
      state[i] = x[i] + s * (d[0][i] + (1 - s) * (d[1][i] + s * (d[2][i] + (1 - s) * d[3][i])));
    }
  }

  /// Whether some state moves by more than the tolerance in that time.
  [[nodiscard]] bool moves_within(double time, const Limits& limits) const {
    for (int i = 0; i < N; ++i) {
      if (magnitude(dense[0][i]) * (time / length) > tolerance(limits, x[i])) {
        return true;
      }
    }
    return false;
  }

 private:
  /// Fills in the dense output, and returns the error as a multiple of the tolerance.
  [[gnu::always_inline]] double try_step(const double* p, const Limits& limits) {
    const double h = length;
    const Attempt<N> step(x, h, [p](int /*stage*/, const double* state, double* rate) {
      Model::dynamics({state, p}, rate);
    });
    double error = 0;
    LF_UNROLL
    for (int i = 0; i < N; ++i) {
      const double size = smaller(magnitude(x[i]), magnitude(step.end[i]));
      const double estimate = magnitude(h * step.blend(DormandPrince::kError, i));
      error = worse(error, estimate / tolerance(limits, size));
      const double change = h * step.blend(DormandPrince::kRows[DormandPrince::kStages - 1], i);
      dense[0][i] = change;
      dense[1][i] = h * step.rates[0][i] - change;
      dense[2][i] = change - h * step.rates[DormandPrince::kStages - 1][i] - dense[1][i];
      dense[3][i] = h * step.blend(DormandPrince::kDense, i);
    }
    return error;
  }

  [[gnu::always_inline]] void conditions_at(const double* p, double s, double* values) const {
    double state[N];
    interpolate(s, state);
    Model::conditions({state, p}, values);
    for (int c = 0; c < C; ++c) {
      values[c] = tamed(values[c]);  // a threshold may be infinite
    }
  }

  /// An affine condition of the dense output is a quartic. Any other must be close to one, or the
  /// step is too long: the result is the misfit, as a multiple of the tolerance.
  [[gnu::always_inline]] double fit_conditions(const double* p, const Limits& limits,
                                               Quartic* fits) const {
    double values[C][5];
    double now[C];
    LF_UNROLL
    for (int point = 0; point < 5; ++point) {
      conditions_at(p, point / 4.0, now);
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
        conditions_at(p, s, now);
        for (int c = 0; c < C; ++c) {
          const double clearance = larger(0, magnitude(fits[c].c[0]) - fits[c].travel());
          const double allowed = limits.atol + limits.rtol * (fits[c].travel() + 100 * clearance);
          error = worse(error, magnitude(now[c] - fits[c].at(s)) / allowed);
        }
      }
    }
    return error;
  }

  [[gnu::always_inline]] double first_crossing(const double* p, const Quartic* fits) const {
    double fraction = 1;
    for (int c = 0; c < C; ++c) {
      const double travel = fits[c].travel();
      if (travel > 0 && travel >= magnitude(fits[c].c[0])) {
        double normal[N];
        condition_normal<Model>({x, p}, c, normal);
        const double scale = larger(dot_of_magnitudes<N>(normal, x), travel);
        fraction = smaller(fraction, fits[c].first_crossing(8 * kRounding * scale));
      }
    }
    return fraction;
  }

  /// A state far below `atol` allows unstable steps, whose dense output swings across borders.
  bool crosses_against_flow(const double* p, double fraction) const {
    double state[N];
    double values[C];
    interpolate(fraction, state);
    Model::conditions({state, p}, values);
    for (int c = C - Model::kBorders; c < C; ++c) {
      if (values[c] >= 0 && slope_of<Model>(c, {state, p}) <= 0) {
        return true;
      }
    }
    return false;
  }
};

}  // namespace lf
