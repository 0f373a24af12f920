// A branch that `where` does not take still gets a gradient of zero, and zero times infinity is
// NaN. So a branch that can overflow is given a harmless input where it is not taken.

#include <numbers>

#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

/// Unlike `clamp`, gives no gradient on the bounds.
Value hardtanh(Value x, Operand low, Operand high) {
  return where(x <= low, low, where(x >= high, high, x));
}

/// PyTorch rounds the slope to float32 in any type.
Value hardsigmoid(const Arguments& c) {
  const Value x = c["self"];
  return with_gradient(hardtanh(x + 3, 0, 6) / 6, {x}, [&](Value gradient) {
    return Values{where(abs(x) < 3, gradient * (1.0F / 6), 0)};
  });
}

Value hardswish(const Arguments& c) {
  const Value x = c["self"];
  return with_gradient(x * hardtanh(x + 3, 0, 6) / 6, {x}, [&](Value gradient) {
    return Values{where(x <= -3, 0, where(x < 3, gradient * (x / 3 + 0.5), gradient))};
  });
}

Value leaky(Value x, Value slope) { return where(x > 0, x, x * slope); }

/// At zero, PyTorch's forward rule takes the other side.
Value learned_leak(Value x, Value slope) {
  return with_tangent_of(leaky(x, slope), where(x >= 0, x, x * slope));
}

Value prelu(const Arguments& c) {
  const Value x = c["self"];
  const Value weight = c["weight"];
  return learned_leak(x,
                      weight.elements() == 1 ? reshape(weight, {}) : per_channel(weight, x.rank()));
}

Value elu(Value x, Operand alpha, Operand scale, Operand input_scale) {
  // At zero, PyTorch gives it the slope of the curve, but no second derivative.
  const Value curve = expm1(where(x < 0, x, 0) * input_scale);
  return where(x <= 0, where(x < 0, curve, x * input_scale) * alpha, x) * scale;
}

Value softplus(Value x, Operand beta, Operand threshold) {
  const Value scaled = x * beta;
  const Value is_linear = scaled > threshold;
  return where(is_linear, x, log1p(exp(where(is_linear, 0, scaled))) / beta);
}

Value gelu(const Arguments& c) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Value x = c["self"];
  if (c.string("approximate") == "tanh") {
    return 0.5 * x * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * (x * x * x))));
  }
  return 0.5 * x * (1 + elementwise(Op::Erf, {x * (sqrt2 / 2)}));
}

Value glu(const Arguments& c) {
  const Value x = c["self"];
  const int axis = c.axis("dim", x.rank());
  const int64_t half = x.size(axis) / 2;
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

Value threshold(const Arguments& c) {
  return where(c["self"] <= c["threshold"], c["value"], c["self"]);
}

Value softshrink(const Arguments& c) {
  const Value x = c["self"];
  return where(abs(x) <= c["lambd"], 0, x - sign(x) * c["lambd"]);
}

template <Value (*Normalize)(Value, int)>
Value along_dim(const Arguments& c) {
  const Value x = c["self"];
  return Normalize(x, c.axis("dim", x.rank()));
}

}  // namespace

Rules activation_rules() {
  using C = const Arguments&;
  return {
      {"relu", [](C c) { return relu(c["self"]); }},
      {"relu6", [](C c) { return hardtanh(c["self"], 0, 6); }},
      {"leaky_relu", [](C c) { return leaky(c["self"], c["negative_slope"]); }},
      {"prelu", prelu},
      {"_prelu_kernel", [](C c) { return learned_leak(c["self"], c["weight"]); }},
      {"threshold", threshold},
      {"hardtanh", [](C c) { return hardtanh(c["self"], c["min_val"], c["max_val"]); }},
      {"hardsigmoid", hardsigmoid},
      {"hardswish", hardswish},
      {"hardshrink", [](C c) { return where(abs(c["self"]) <= c["lambd"], 0, c["self"]); }},
      {"softshrink", softshrink},

      {"elu", [](C c) { return elu(c["self"], c["alpha"], c["scale"], c["input_scale"]); }},
      {"celu", [](C c) { return elu(c["self"], c["alpha"], 1, 1 / c["alpha"]); }},
      {"selu", [](C c) { return elu(c["self"], kSeluAlpha, kSeluScale, 1); }},
      {"softplus", [](C c) { return softplus(c["self"], c["beta"], c["threshold"]); }},
      {"mish", [](C c) { return c["self"] * tanh(softplus(c["self"], 1, 20)); }},
      {"silu", [](C c) { return c["self"] * sigmoid(c["self"]); }},
      {"gelu", gelu},
      {"glu", glu},
      {"log_sigmoid log_sigmoid_forward", [](C c) { return log_sigmoid(c["self"]); }},

      {"softmax _softmax special_softmax", along_dim<softmax>},
      {"_safe_softmax", along_dim<masked_softmax>},
      {"log_softmax _log_softmax special_log_softmax", along_dim<log_softmax>},
  };
}

}  // namespace loopfuse
