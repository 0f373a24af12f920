// Operators, comparisons, logic and selection.

#include <cmath>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value truth(const Arguments& c, Arguments::Name name) { return c.as(name, DType::Bool); }

/// On bools, PyTorch's arithmetic is logic.
template <Op Numeric, Op Logical>
Value binary(const Arguments& c) {
  if (c.working_dtype() == DType::Bool) {
    return elementwise(Logical, {truth(c, "self"), truth(c, "other")});
  }
  return elementwise(Numeric, {c["self"], c["other"]});
}

Value add(const Arguments& c) {
  if (c.working_dtype() == DType::Bool) {
    const Value other = truth(c, "other");
    return truth(c, "self") | (is_number(truth(c, "alpha"), 1) ? other : other & truth(c, "alpha"));
  }
  return c["self"] + c["other"] * c["alpha"];
}

Value fmod(Value a, Value b) { return elementwise(Op::Mod, {a, b}); }

/// Where division towards zero has rounded up.
Value rounded_up(Value a, Value b) {
  const Value rest = fmod(a, b);
  return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0));
}

Value remainder(Value a, Value b) { return where(rounded_up(a, b), fmod(a, b) + b, fmod(a, b)); }

Value floor_divide(Value a, Value b) {
  a = detach(a);
  b = detach(b);
  const Value correction = cast(rounded_up(a, b), a.dtype());
  if (!is_float(a.dtype())) {
    return a / b - correction;
  }
  // floor(a / b) would be one too large where the quotient rounds up to an integer.
  const Value whole = elementwise(Op::Round, {(a - fmod(a, b)) / b - correction});
  return where(equal(b, 0), a / b, whole);
}

Value divide(const Arguments& c) {
  const std::string mode = c.string("rounding_mode");
  if (mode == "floor") {
    return floor_divide(c["self"], c["other"]);
  }
  const Value quotient = c["self"] / c["other"];
  return mode == "trunc" && is_float(quotient.dtype()) ? trunc(detach(quotient)) : quotient;
}

Value repeated_product(Value x, int exponent) {
  if (exponent == 0) {
    return full_like(x, 1);
  }
  const Value half = repeated_product(x, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * x;
}

Value power(const Arguments& c) {
  const Value x = c["self"];
  const Value exponent = c["exponent"];
  const bool is_real = is_float(x.dtype());
  if (exponent.op() == Op::Constant && exponent.rank() == 0) {
    const double n = exponent.node().number;
    const double most_factors = is_real ? 16 : 63;  // each float product adds a rounding error
    if (n == std::floor(n) && n >= 0 && n <= most_factors) {
      return repeated_product(x, static_cast<int>(n));
    }
    if (is_real && (n == -1 || n == -2)) {
      return repeated_product(1 / x, static_cast<int>(-n));
    }
    if (is_real && std::abs(n) == 0.5) {
      return n > 0 ? sqrt(x) : 1 / sqrt(x);
    }
  }
  if (!is_real) {
    c.refuse("integers, unless the exponent is a small fixed number");
  }
  return pow(x, exponent);
}

/// Starts from the nearer end, so that both ends are reached exactly.
Value lerp(const Arguments& c) {
  const Value weight = c["weight"];
  const Value distance = c["end"] - c["self"];
  const Value from_start = c["self"] + weight * distance;
  const Value from_end = c["end"] - distance * (1 - weight);
  if (weight.op() == Op::Constant) {
    return std::abs(weight.node().number) < 0.5 ? from_start : from_end;
  }
  return where(abs(weight) < 0.5, from_start, from_end);
}

template <Op Comparison, bool Swapped = false>
Value compare(const Arguments& c) {
  const DType dtype = std::max(c.promoted({"self", "other"}), DType::Int64);
  const Value a = c.operand(Swapped ? "other" : "self", dtype);
  const Value b = c.operand(Swapped ? "self" : "other", dtype);
  return elementwise(Comparison, {a, b});
}

Value logical_and(const Arguments& c) { return truth(c, "self") & truth(c, "other"); }
Value logical_or(const Arguments& c) { return truth(c, "self") | truth(c, "other"); }
Value logical_xor(const Arguments& c) { return ~equal(truth(c, "self"), truth(c, "other")); }
Value logical_not(const Arguments& c) { return ~truth(c, "self"); }

template <Rule::One Logical>
Value bitwise(const Arguments& c) {
  if (c.working_dtype() != DType::Bool) {
    c.refuse("integers");
  }
  return Logical(c);
}

Value choose(const Arguments& c) {
  if (!c.has("self")) {
    c.refuse("only a condition, as the result's shape then depends on values");
  }
  const DType dtype = c.result_dtype();
  return where(truth(c, "condition"), c.as("self", dtype), c.as("other", dtype));
}

Value branch(const Arguments& c) {
  return elementwise(Op::Branch, {c.tensor("condition"), c.tensor("yes"), c.tensor("no")});
}

Value masked_fill(const Arguments& c) {
  return where(truth(c, "mask"), c.as("value", c.result_dtype()), c.tensor("self"));
}

/// fmax and fmin: a NaN loses. A tie is split, or goes to the first.
template <bool Largest>
Value extreme_number(const Arguments& c) {
  const Value a = c["self"];
  const Value b = c["other"];
  const Value winner = where((Largest ? a >= b : a <= b) | is_nan(b), a, b);
  if (c.splits_ties()) {
    return where(equal(a, b), maximum(a, b), winner);
  }
  // PyTorch's forward rule for fmax gives a tie to the second.
  return Largest && is_float(a.dtype()) ? with_tangent_of(winner, where(equal(a, b), b, winner))
                                        : winner;
}

/// Where ties are split, a tensor shares the gradient with a value on it, and a number takes all.
Value clamp_between(const Arguments& c) {
  const Value x = c["self"];
  const Value low = c["min"];
  const Value high = c["max"];
  if (!is_float(x.dtype())) {
    return clamp(x, low, high);
  }
  if (!c.splits_ties()) {
    const Value plain = clamp(x, low, high);
    const Value clamped = where(is_nan(plain), detach(plain), plain);  // a NaN has no gradient
    // With one tensor for a bound, PyTorch's forward rule for `clamp` gives a tie to that.
    const Value bound = low ? low : high;
    const bool has_one_tensor = !(low && high) && (c.is_tensor("min") || c.is_tensor("max"));
    const bool differs = has_one_tensor && (c.op() == "clamp" || c.op() == "clip");
    return differs ? with_tangent_of(clamped, where(equal(x, bound), bound, clamped)) : clamped;
  }
  if (!c.is_tensor("min") && !c.is_tensor("max")) {
    const Value clamped = clamp(x, low, high);
    const Value is_inside = low && high ? (x > low) & (x < high) : (low ? x > low : x < high);
    return where(is_inside, clamped, detach(clamped));
  }
  if (!low || !high) {
    return low ? maximum(x, low) : minimum(x, high);
  }
  const Value unsplit = where(x < low, low, where(x > high, high, x));
  const Value split = minimum(maximum(x, low), high);
  return where(equal(low, high) | is_nan(x), unsplit, split);
}

}  // namespace

Rules arithmetic_rules() {
  using C = const Arguments&;
  return {
      {"add", add},
      {"sub subtract", [](C c) { return c["self"] - c["other"] * c["alpha"]; }},
      {"rsub", [](C c) { return c["other"] - c["self"] * c["alpha"]; }},
      {"mul multiply", binary<Op::Mul, Op::And>},
      {"div divide true_divide", divide},
      {"floor_divide", [](C c) { return floor_divide(c["self"], c["other"]); }},
      {"fmod", [](C c) { return fmod(c["self"], c["other"]); }},
      {"remainder", [](C c) { return remainder(c["self"], c["other"]); }},
      {"pow", power},
      {"neg negative", [](C c) { return -c["self"]; }},
      {"abs absolute", [](C c) { return abs(c["self"]); }},
      {"sign sgn",
       [](C c) {
         // By way of `floor`, so that the gradient is zero, as PyTorch's is, and not absent.
         const Value x = c["self"];
         return is_float(x.dtype()) ? where(equal(x, 0), abs(floor(x)), sign(x)) : sign(x);
       }},
      {"square", [](C c) { return c["self"] * c["self"]; }},
      {"reciprocal", [](C c) { return 1 / c["self"]; }},
      {"addcmul", [](C c) { return c["self"] + c["value"] * c["tensor1"] * c["tensor2"]; }},
      {"addcdiv", [](C c) { return c["self"] + c["value"] * c["tensor1"] / c["tensor2"]; }},
      {"lerp", lerp},

      {"maximum", binary<Op::Maximum, Op::Or>},
      {"minimum", binary<Op::Minimum, Op::And>},
      {"fmax", extreme_number<true>},
      {"fmin", extreme_number<false>},
      {"clamp clip clamp_min clamp_max", clamp_between},
      {"where", choose},
      {"loopfuse::branch", branch},
      {"masked_fill", masked_fill},

      {"eq", compare<Op::Equal>},
      {"ne not_equal", [](C c) { return ~compare<Op::Equal>(c); }},
      {"lt less", compare<Op::Less>},
      {"le less_equal", compare<Op::LessEqual>},
      {"gt greater", compare<Op::Less, true>},
      {"ge greater_equal", compare<Op::LessEqual, true>},

      {"logical_and", logical_and},
      {"logical_or", logical_or},
      {"logical_xor", logical_xor},
      {"logical_not", logical_not},
      {"bitwise_and __and__ __iand__", bitwise<logical_and>},
      {"bitwise_or __or__ __ior__", bitwise<logical_or>},
      {"bitwise_xor __xor__ __ixor__", bitwise<logical_xor>},
      {"bitwise_not", bitwise<logical_not>},
  };
}

}  // namespace loopfuse
