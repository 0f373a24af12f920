#pragma once

#include <functional>

#include "ir/loop.h"

// Gives values a backward that replaces the derivative of how they are computed.
namespace loopfuse {

struct CustomRules {
  Values inputs;
  Values cotangents;  // placeholders, one for each output
  Values gradients;   // one for each input, in terms of those
  Validity validity = Validity::AnyOrder;
  // Likewise for forward mode. Without these, it takes the transpose of the backward.
  Values input_tangents = {};
  Values tangents = {};
};

Values with_rules(Values outputs, const CustomRules& rules);

/// `rule` takes the gradients of `outputs`, and gives those of `inputs`. It must be linear.
Values with_gradients(const Values& outputs, const Values& inputs,
                      const std::function<Values(const Values&)>& rule,
                      Validity validity = Validity::AnyOrder);

/// The same, for one output.
Value with_gradient(Value output, const Values& inputs, const std::function<Values(Value)>& rule);

/// For an elementwise function of `x`, whose derivative is `slope`.
Value with_slope(Value output, Value x, Value slope);

}  // namespace loopfuse
