#pragma once

#include <functional>

#include "ir/value.h"

// Gives values a backward that replaces the derivative of how they are computed.
namespace loopfuse {

/// `gradients`, one for each of `inputs`, are written in terms of `cotangents`, one for each of
/// `outputs`.
Values with_backward(Values outputs, const Values& cotangents, const Values& inputs,
                     const Values& gradients);

/// `rule` takes the gradients of `outputs`, and gives those of `inputs`. It must be linear.
Values with_gradients(const Values& outputs, const Values& inputs,
                      const std::function<Values(const Values&)>& rule);

/// The same, for one output.
Value with_gradient(Value output, const Values& inputs, const std::function<Values(Value)>& rule);

/// For an elementwise function of `x`, whose derivative is `slope`.
Value with_slope(Value output, Value x, Value slope);

}  // namespace loopfuse
