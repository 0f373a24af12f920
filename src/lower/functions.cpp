// Elementary functions, rounding and tests for special values.

#include <cmath>
#include <numbers>

#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

using std::numbers::ln2;
using std::numbers::pi;

template <Op Primitive>
Value primitive(const Arguments& c) {
  return elementwise(Primitive, {c["self"]});
}

Value atan2(Operand y, Operand x) { return elementwise(Op::Atan2, {y, x}); }

/// sqrt(1 - x²), without cancellation near ±1.
Value other_leg(Value x) { return sqrt((1 - x) * (1 + x)); }

Value asinh(const Arguments& c) {
  const Value x = c["self"];
  // Not abs(x), whose gradient vanishes at zero.
  const Value size = where(x < 0, -x, x);
  const Value is_huge = size > 0x1p28;  // its square swamps the one, and may overflow
  const Value small = where(is_huge, 0, size);
  const Value result = where(is_huge, log(where(is_huge, size, 1)) + ln2,
                             log1p(small + small * small / (1 + sqrt(1 + small * small))));
  return where(x < 0, -result, result);
}

Value acosh(const Arguments& c) {
  const Value x = c["self"];
  const Value is_huge = x > 0x1p28;  // twice it may overflow
  const Value small = where(is_huge, 2, x);
  const Value result = where(is_huge, log(where(is_huge, x, 1)) + ln2,
                             log1p((small - 1) + sqrt(small - 1) * sqrt(small + 1)));
  return with_slope(result, x, 1 / sqrt((x - 1) * (x + 1)));
}

/// exp(x) / 2, which is finite a little beyond where exp(x) is.
Value half_exp(Value x) {
  const Value root = exp(x * 0.5);
  return root * 0.5 * root;
}

Value cosh(Value x) { return half_exp(x) + half_exp(-x); }

Value sinh(Value x) {
  const Value is_small = abs(x) < 1;  // there the two terms would cancel
  const Value small = where(is_small, x, 0);
  return where(is_small, (expm1(small) - expm1(-small)) * 0.5, half_exp(x) - half_exp(-x));
}

Value logit(const Arguments& c) {
  Value x = c["self"];
  if (const Value bound = c["eps"]) {
    x = where(bound >= 0, clamp(x, bound, 1 - bound), x);
  }
  return log(x / (1 - x));
}

Value xlogy(const Arguments& c) {
  const Value x = c["self"];
  const Value y = c["other"];
  const Value vanishes = equal(x, 0) & ((y <= 0) | equal(y, kInfinity));
  return with_gradient(x * log(where(vanishes, 1, y)), {x, y}, [&](Value gradient) {
    const Value is_flat = (equal(gradient, 0) & ~is_nan(y)) | (equal(x, 0) & (y <= 0));
    const Value of_x = where(is_flat, 0, gradient * log(y));
    return Values{sum_to(of_x, x.shape()), sum_to(gradient * x / y, y.shape())};
  });
}

/// Rounds to the precision and range of a half type, and keeps the wider one.
Value round_to_half(Value x, std::string_view dtype) {
  const bool is_brain = dtype == "bfloat16";
  const double epsilon = is_brain ? 0x1p-7 : 0x1p-10;
  const double smallest_normal = is_brain ? 0x1p-126 : 0x1p-14;
  const double largest = (2 - epsilon) * (is_brain ? 0x1p127 : 0x1p15);
  x = cast(x, DType::Float32);
  const Value binade = maximum(elementwise(Op::PowerOfTwo, {x}), smallest_normal);
  const Value rounded = elementwise(Op::Round, {x / binade / epsilon}) * epsilon * binade;
  return where(abs(rounded) <= largest, rounded, x * kInfinity);
}

/// A cast to a half type that the user asked for, in a step that is computed in float32.
Value through_half(const Arguments& c) {
  const Value x = c.source();
  const std::string half = c.string("half");
  if (!is_float(x.dtype())) {
    return round_to_half(x, half);
  }
  return with_gradient(round_to_half(x, half), {x}, [&](Value gradient) {
    return Values{cast(round_to_half(gradient, half), x.dtype())};
  });
}

Value ceil(Value x) { return -floor(-x); }

template <Value (*Rounding)(Value)>
Value rounded(const Arguments& c) {
  return is_float(c.working_dtype()) ? Rounding(c["self"]) : c["self"];
}

Value round(const Arguments& c) {
  const Value x = c["self"];
  const int64_t decimals = c.integer("decimals", 0);
  if (!is_float(x.dtype())) {
    if (decimals != 0) {
      c.refuse("`decimals` on integers");
    }
    return x;
  }
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals >= 0 ? elementwise(Op::Round, {x * scale}) / scale
                       : elementwise(Op::Round, {x / scale}) * scale;
}

Value nan_to_num(const Arguments& c) {
  const Value x = c.tensor("self");
  if (!is_float(x.dtype())) {
    return x;
  }
  const double largest = x.dtype() == DType::Float32 ? std::numeric_limits<float>::max()
                                                     : std::numeric_limits<double>::max();
  const Value bounded = where(equal(x, kInfinity), c.as("posinf", x.dtype(), largest),
                              where(equal(x, -kInfinity), c.as("neginf", x.dtype(), -largest), x));
  return where(is_nan(x), c.as("nan", x.dtype(), 0), bounded);
}

Value heaviside(const Arguments& c) {
  const Value x = c["self"];
  return where(equal(x, 0), detach(c["values"]), cast(x > 0, x.dtype()));
}

/// The argument as a float, so that it can be compared with infinity.
Value real(const Arguments& c) {
  return c.as("self", std::max(c.tensor("self").dtype(), DType::Float32));
}

}  // namespace

Rules function_rules() {
  using C = const Arguments&;
  return {
      {"sqrt", primitive<Op::Sqrt>},
      {"rsqrt", [](C c) { return 1 / sqrt(c["self"]); }},
      {"exp", primitive<Op::Exp>},
      {"exp2 special_exp2", [](C c) { return pow(2, c["self"]); }},
      {"expm1 special_expm1", primitive<Op::Expm1>},
      {"log", primitive<Op::Log>},
      {"log2", primitive<Op::Log2>},
      {"log10", primitive<Op::Log10>},
      {"log1p special_log1p", primitive<Op::Log1p>},
      {"logaddexp", [](C c) { return logaddexp(c["self"], c["other"]); }},
      {"xlogy special_xlogy", xlogy},
      {"sigmoid special_expit", primitive<Op::Sigmoid>},
      {"logit special_logit", logit},
      {"erf special_erf", primitive<Op::Erf>},
      {"erfc special_erfc", primitive<Op::Erfc>},

      {"sin", primitive<Op::Sin>},
      {"cos", primitive<Op::Cos>},
      {"tan", [](C c) { return sin(c["self"]) / cos(c["self"]); }},
      {"asin arcsin", [](C c) { return atan2(c["self"], other_leg(c["self"])); }},
      {"acos arccos", [](C c) { return atan2(other_leg(c["self"]), c["self"]); }},
      {"atan arctan", [](C c) { return atan2(c["self"], 1); }},
      {"atan2 arctan2", [](C c) { return atan2(c["self"], c["other"]); }},
      {"deg2rad", [](C c) { return c["self"] * (pi / 180); }},
      {"rad2deg", [](C c) { return c["self"] * (180 / pi); }},

      {"sinh", [](C c) { return with_slope(sinh(c["self"]), c["self"], cosh(c["self"])); }},
      {"cosh", [](C c) { return with_slope(cosh(c["self"]), c["self"], sinh(c["self"])); }},
      {"tanh", primitive<Op::Tanh>},
      {"asinh arcsinh", asinh},
      {"acosh arccosh", acosh},
      {"atanh arctanh", [](C c) { return (log1p(c["self"]) - log1p(-c["self"])) * 0.5; }},

      {"floor", rounded<floor>},
      {"ceil", rounded<ceil>},
      {"trunc fix", rounded<trunc>},
      {"round", round},
      {"loopfuse::through_half", through_half},
      // A node that nothing else is equal to, so that a second derivative can find it in a rule.
      {"loopfuse::output",
       [](const Arguments& c) { return with_tangent_of(c.tensor("self"), c.tensor("self")); }},
      {"frac", [](C c) { return c["self"] - trunc(c["self"]); }},
      {"heaviside", heaviside},

      {"nan_to_num", nan_to_num},
      {"isnan", [](C c) { return is_nan(real(c)); }},
      {"isinf", [](C c) { return equal(abs(real(c)), kInfinity); }},
      {"isposinf", [](C c) { return equal(real(c), kInfinity); }},
      {"isneginf", [](C c) { return equal(real(c), -kInfinity); }},
      {"isfinite", [](C c) { return abs(real(c)) < kInfinity; }},
  };
}

}  // namespace loopfuse
