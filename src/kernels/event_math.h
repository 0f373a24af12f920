#pragma once

#include "kernels/event_abi.h"
#include "kernels/math.h"

// Loops over states are short, and unrolling them lets the compiler drop structural zeros.
#define LF_UNROLL _Pragma("GCC unroll 16")

// What a neuron's generated functions and both of its integrators share.
namespace lf {

constexpr double kNever = __builtin_inf();
constexpr double kFailed = __builtin_nan("");
constexpr double kRounding = 0x1p-51;

/// The arguments of a neuron's functions.
struct Point {
  const double* x;
  const double* p;
  const double* w = nullptr;
};

/// Where their derivatives add the gradients of those arguments.
struct Sink {
  double* x;
  double* p;
  double* w = nullptr;
};

/// One number in the narrowest vector, so that the op table's spellings apply to it.
struct OneLane {
  LF_INLINE auto splat(double x) { return lf::splat<Vector<double, 2>>(x); }

  template <class M>
  LF_INLINE M mask(M comparison) {
    return comparison;
  }
};

LF_INLINE double magnitude(double x) { return __builtin_fabs(x); }
LF_INLINE double larger(double a, double b) { return a > b ? a : b; }
LF_INLINE double smaller(double a, double b) { return a < b ? a : b; }

/// A huge number in the place of infinity: it can be subtracted from itself, or multiplied by zero.
LF_INLINE double tamed(double x) {
  return magnitude(x) == kNever ? __builtin_copysign(1e200, x) : x;
}

LF_INLINE double multiply_add(double a, double b, double c) {
#if defined(__FP_FAST_FMA)
  return __builtin_fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <int N>
LF_INLINE double dot(const double* a, const double* b) {
  double sum = a[0] * b[0];
  LF_UNROLL
  for (int i = 1; i < N; ++i) {
    sum = multiply_add(a[i], b[i], sum);
  }
  return sum;
}

template <int N>
LF_INLINE double dot_of_magnitudes(const double* a, const double* b) {
  double sum = magnitude(a[0] * b[0]);
  LF_UNROLL
  for (int i = 1; i < N; ++i) {
    sum += magnitude(a[i] * b[i]);
  }
  return sum;
}

template <int N>
LF_INLINE void copy(double* to, const double* from) {
  LF_UNROLL
  for (int i = 0; i < N; ++i) {
    to[i] = from[i];
  }
}

template <int N>
LF_INLINE double total_magnitude(const double* x) {
  double sum = magnitude(x[0]);
  LF_UNROLL
  for (int i = 1; i < N; ++i) {
    sum += magnitude(x[i]);
  }
  return sum;
}

/// The position of the largest magnitude.
template <int N>
LF_INLINE int largest_of(const double* x) {
  int largest = 0;
  for (int i = 1; i < N; ++i) {
    largest = magnitude(x[i]) > magnitude(x[largest]) ? i : largest;
  }
  return largest;
}

template <int N>
LF_INLINE bool all_finite(const double* x) {
  return total_magnitude<N>(x) < kNever;
}

/// How long a function needs at least to rise by `gap`, given its slope now and a bound on its
/// second derivative. Steps of this length pass no crossing, and converge on one quadratically.
LF_INLINE double safe_step(double gap, double slope, double bend) {
  const double root = __builtin_sqrt(slope * slope + 2 * bend * gap);
  if (slope > 0) {
    return 2 * gap / (slope + root);
  }
  return bend > 0 ? (root - slope) / bend : kNever;
}

/// `time + step`, but always a later number than `time`.
LF_INLINE double later(double time, double step) {
  const double least =
      time > 0 ? __builtin_bit_cast(double, __builtin_bit_cast(Index, time) + 1) : __DBL_MIN__;
  return larger(least, time + step);
}

/// The gradient of one condition with respect to the state.
template <class Model>
LF_INLINE void condition_normal(Point at, int condition, double* normal) {
  double chosen[Model::kConditions] = {};
  double unused[Model::kParameters + 1] = {};
  chosen[condition] = 1;
  for (int i = 0; i < Model::kStates; ++i) {
    normal[i] = 0;
  }
  Model::conditions_vjp(at, chosen, {normal, unused});
}

/// A bit for each condition that is negative. It also gives their `values`.
template <class Model>
LF_INLINE unsigned negative_conditions(Point at, double* values) {
  Model::conditions(at, values);
  unsigned below = 0;
  LF_UNROLL
  for (int c = 0; c < Model::kConditions; ++c) {
    below |= static_cast<unsigned>(values[c] < 0) << c;
  }
  return below;
}

/// A rate may overflow at the threshold. Gradients depend only on ratios of rates there, so any
/// huge number can stand for it.
template <class Model>
LF_INLINE void finite_rates(Point at, double* rates) {
  Model::dynamics(at, rates);
  LF_UNROLL
  for (int i = 0; i < Model::kStates; ++i) {
    rates[i] = tamed(rates[i]);
  }
}

/// How fast the loss would change if the state moved along its path. That is the same all the way
/// from one event to the next.
template <class Model>
LF_INLINE double drift_of(Point at, const double* adjoint) {
  double rates[Model::kStates];
  finite_rates<Model>(at, rates);
  return dot<Model::kStates>(adjoint, rates);
}

template <class Model>
static double slope_of(int condition, Point at) {
  double normal[Model::kStates];
  condition_normal<Model>(at, condition, normal);
  return drift_of<Model>(at, normal);
}

}  // namespace lf
