// Special functions. They are computed in float64, whose spare digits absorb the cancellation in
// their recurrences.

#include <cmath>
#include <numbers>
#include <ranges>

#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

constexpr int kAsymptoticFrom = 10;  // from here on, the series below are exact to rounding

/// The coefficients start with the constant term.
Value polynomial(Value x, std::initializer_list<double> coefficients) {
  Value total;
  for (const double term : std::views::reverse(coefficients)) {
    total = total ? total * x + term : full_like(x, term);
  }
  return total;
}

/// π times the distance to the nearest whole number, which keeps the digits that π x would lose.
Value reduced_angle(Value x) { return pi * (x - elementwise(Op::Round, {x})); }

/// An argument of the gamma function, reflected if it is negative and raised if it is small.
struct GammaArgument {
  explicit GammaArgument(Value x)
      : is_reflected(x < 0),
        positive(where(is_reflected, 1 - x, x)),
        is_raised(positive < kAsymptoticFrom),
        large(where(is_raised, positive + kAsymptoticFrom, positive)) {}

  Value is_reflected, positive, is_raised, large;
};

Value log_gamma(Value x) {
  const GammaArgument a(x);
  Value passed = a.positive;
  for (int i = 1; i < kAsymptoticFrom; ++i) {
    passed = passed * (a.positive + i);
  }
  const Value series =
      polynomial(1 / (a.large * a.large),
                 {1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188, -691. / 360360, 1. / 156});
  const Value stirling =
      (a.large - 0.5) * (log(a.large) - 1) + (std::log(2 * pi) - 1) / 2 + series / a.large;
  const Value direct = stirling - log(where(a.is_raised, passed, 1));
  const Value result = where(a.is_reflected, log(pi / abs(sin(reduced_angle(x)))) - direct, direct);
  return where(equal(x, 1) | equal(x, 2), 0, where(equal(x, -kInfinity), kInfinity, result));
}

Value digamma(Value x) {
  const GammaArgument a(x);
  Value passed = 1 / a.positive;
  for (int i = 1; i < kAsymptoticFrom; ++i) {
    passed = passed + 1 / (a.positive + i);
  }
  const Value small = 1 / (a.large * a.large);
  const Value series = polynomial(
      small, {1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132, -691. / 32760, 1. / 12});
  const Value direct =
      log(a.large) - 0.5 / a.large - small * series - where(a.is_raised, passed, 0);
  const Value angle = reduced_angle(x);
  const Value reflected = where(equal(angle, 0), std::numeric_limits<double>::quiet_NaN(),
                                direct - pi * cos(angle) / sin(angle));
  return where(a.is_reflected, reflected, direct);
}

/// With as few terms as PyTorch takes, which leave an error of up to 1e-9.
Value trigamma(Value x) {
  constexpr int kTerms = 6;
  const Value is_reflected = x < 0.5;
  const Value positive = where(is_reflected, 1 - x, x);
  const Value large = positive + kTerms;
  const Value small = 1 / (large * large);
  Value total = (1 + 0.5 / large + small * polynomial(small, {1. / 6, -1. / 30, 1. / 42})) / large;
  for (int i = 0; i < kTerms; ++i) {
    total = total + 1 / ((positive + i) * (positive + i));
  }
  const Value sine = sin(pi * x);
  return where(is_reflected, pi * pi / (sine * sine) - total, total);
}

Value tetragamma(Value x) {
  const GammaArgument a(x);
  Value passed = full_like(x, 0);
  for (int i = 0; i < kAsymptoticFrom; ++i) {
    passed = passed + 2 / ((a.positive + i) * (a.positive + i) * (a.positive + i));
  }
  const Value small = 1 / (a.large * a.large);
  const Value series = polynomial(small, {1. / 2, -1. / 6, 1. / 6, -3. / 10, 5. / 6, -691. / 210});
  const Value direct = -small * (1 + 1 / a.large + small * series) - where(a.is_raised, passed, 0);
  const Value sine = sin(reduced_angle(x));
  const Value turn = 2 * pi * pi * pi * cos(reduced_angle(x)) / (sine * sine * sine);
  return where(a.is_reflected, direct - turn, direct);
}

// Each slope has one of its own, since the derivative of a series is not what PyTorch computes.
Value digamma_slope(Value x) { return with_slope(trigamma(x), x, tetragamma(x)); }
Value log_gamma_slope(Value x) { return with_slope(digamma(x), x, digamma_slope(x)); }

/// Winitzki's approximation, good to 0.2%, and two steps of Halley's method.
Value inverse_erf(Value y) {
  constexpr double kShape = 0.147;
  const Value size = abs(y);
  const Value tail = log((1 - size) * (1 + size));
  const Value middle = 2 / (pi * kShape) + tail * 0.5;
  Value x = sqrt(maximum(sqrt(middle * middle - tail / kShape) - middle, 0));
  for (int step = 0; step < 2; ++step) {
    const Value excess = where(size < 0.5, elementwise(Op::Erf, {x}) - size,
                               (1 - size) - elementwise(Op::Erfc, {x}));
    const Value newton = excess * exp(x * x) / (2 * inv_sqrtpi);
    x = x - newton / (1 + x * newton);
  }
  return sign(y) * where(equal(size, 1), kInfinity, x);
}

Value inverse_erf_slope(Value y) {
  const Value x = inverse_erf(y);
  return exp(x * x) / (2 * inv_sqrtpi);
}

/// The logarithm of the normal density.
Value log_bell(Value x) { return -0.5 * x * x - std::log(2 * pi) / 2; }

Value log_normal_tail(Value x) {
  constexpr double kFarOut = -30;  // erfc underflows a little further on, and the series is exact
  const Value tail = elementwise(Op::Erfc, {abs(x) / sqrt2}) * 0.5;
  const Value series = polynomial(1 / (x * x), {1, -1, 3, -15, 105, -945, 10395});
  return where(x < kFarOut, log_bell(x) + log(series / -x), where(x < 0, log(tail), log1p(-tail)));
}

Value log_normal_tail_slope(Value x) { return exp(log_bell(x) - log_normal_tail(x)); }

template <Value (*Function)(Value), Value (*Slope)(Value)>
Value widened(const Arguments& c) {
  const Value x = c["self"];
  const Value wide = cast(x, DType::Float64);
  return cast(with_slope(Function(wide), wide, Slope(wide)), x.dtype());
}

}  // namespace

Rules special_rules() {
  return {
      {"lgamma special_gammaln", widened<log_gamma, log_gamma_slope>},
      {"digamma special_digamma special_psi", widened<digamma, digamma_slope>},
      {"erfinv special_erfinv", widened<inverse_erf, inverse_erf_slope>},
      {"special_log_ndtr", widened<log_normal_tail, log_normal_tail_slope>},
  };
}

}  // namespace loopfuse
