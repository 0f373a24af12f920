#pragma once

#include <functional>

#include "autodiff/activity.h"

namespace loopfuse::testing {

using StepRule = std::function<Value(Value x, Value h, Value weight)>;

/// The loop `h = step(x, h, weight)`, which writes out every `h`. Its inputs are x, the first h,
/// and a square weight.
Loop recurrence(int64_t batch, int64_t width, const StepRule& step);
Value elman_step(Value x, Value h, Value weight);
Loop lstm(int64_t batch, int64_t width);

PortSet every_input(const Loop& loop);
PortSet every_output(const Loop& loop);

/// The live nodes that apply `op`.
std::vector<Node> nodes_with(const Loop& loop, Op op);

}  // namespace loopfuse::testing
