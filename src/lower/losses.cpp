// Loss functions.

#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

// The values of ATen's `reduction` argument.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

Value total(Value x) { return reshape(sum(x, axis_range(0, x.rank())), {}); }

/// Reduces a loss that is given per element.
template <Rule::One PerElement>
Value reduced(const Arguments& c) {
  const Value loss = PerElement(c);
  const int64_t reduction = c.integer("reduction");
  if (reduction == kNone) {
    return loss;
  }
  return reduction == kMean ? total(loss) / static_cast<double>(loss.elements()) : total(loss);
}

Value error(const Arguments& c) { return c["self"] - c["target"]; }
Value squared_error(const Arguments& c) { return error(c) * error(c); }
Value absolute_error(const Arguments& c) { return abs(error(c)); }

Value huber(Value error, Value delta) {
  return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta));
}

Value huber_error(const Arguments& c) { return huber(error(c), c["delta"]); }

Value smooth_error(const Arguments& c) {
  const Value is_sharp = equal(c["beta"], 0);
  const Value beta = where(is_sharp, 1, c["beta"]);
  return where(is_sharp, absolute_error(c), huber(error(c), beta) / beta);
}

/// PyTorch bounds the loss and its slope separately.
Value binary_cross_entropy(const Arguments& c) {
  constexpr double kLowestLog = -100;
  constexpr double kLowestVariance = 1e-12F;
  const Value p = c["self"];
  const Value target = c["target"];
  const Value of_no = maximum(log1p(-p), kLowestLog);
  const Value of_yes = maximum(log(p), kLowestLog);
  const auto rule = [&](Value gradient) {
    const Value slope = (p - target) / maximum((1 - p) * p, kLowestVariance);
    return Values{gradient * slope, gradient * (of_no - of_yes)};
  };
  const Value loss = with_gradient((target - 1) * of_no - target * of_yes, {p, target}, rule);
  return times(loss, c["weight"]);
}

Value cross_entropy_of_logits(const Arguments& c) {
  const Value x = c["self"];
  const Value target = c["target"];
  const Value boost = c.has("pos_weight") ? (c["pos_weight"] - 1) * target + 1 : Value();
  return times((1 - target) * x - times(log_sigmoid(x), boost), c["weight"]);
}

int class_axis(Value scores) { return scores.rank() == 1 ? 0 : 1; }

Value negative_log_likelihood(const Arguments& c, Value scores) {
  const int axis = class_axis(scores);
  const Value target = c.tensor("target");
  if (target.dtype() != DType::Int64 || target.rank() != scores.rank() - 1 ||
      c.number("label_smoothing", 0) != 0) {
    c.refuse("class probabilities as targets, or label smoothing");
  }
  const Value ignored = equal(target, c.number("ignore_index"));
  const Value label = unsqueeze(check_index(where(ignored, 0, target), scores.size(axis)), axis);
  const auto at_label = [&](Value x) { return squeeze(pick(x, label, axis), axis); };

  Value weight = constant(c.graph(), 1, scores.dtype());
  if (c.has("weight")) {
    const Value classes = axis == 0 ? c["weight"] : per_channel(c["weight"], scores.rank());
    weight = at_label(broadcast(detach(classes), scores.shape()));
  }
  const Value loss = where(ignored, 0, -at_label(scores) * weight);
  const int64_t reduction = c.integer("reduction");
  if (reduction == kNone) {
    return loss;
  }
  return reduction == kMean ? total(loss) / total(where(ignored, 0, weight)) : total(loss);
}

Value cross_entropy(const Arguments& c) {
  return negative_log_likelihood(c, log_softmax(c["self"], class_axis(c["self"])));
}

}  // namespace

Rules loss_rules() {
  using C = const Arguments&;
  return {
      {"mse_loss", reduced<squared_error>},
      {"l1_loss", reduced<absolute_error>},
      {"smooth_l1_loss", reduced<smooth_error>},
      {"huber_loss", reduced<huber_error>},
      {"binary_cross_entropy", reduced<binary_cross_entropy>},
      {"binary_cross_entropy_with_logits", reduced<cross_entropy_of_logits>},
      {"nll_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward",
       [](C c) { return negative_log_likelihood(c, c["self"]); }},
      {"cross_entropy_loss", cross_entropy},
  };
}

}  // namespace loopfuse
