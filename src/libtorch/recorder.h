#pragma once

#include "libtorch/trace.h"

namespace loopfuse::detail {

/// One real step of a loop, and what was seen of it.
struct Probe {
  Trace trace;
  Tensors values;    // every recorded tensor, as the step left it
  Tensors captured;  // those that came from outside the step
  Tensors state;     // copies of what the step received
  Tensors x;
  bool has_custom_function = false;
  std::string obstacle;  // the first reason why the trace cannot stand for the step, if any
};

/// Runs the step, and fills `probe` with the outermost ATen calls that it makes on this thread.
StepResult record(const StepFunction& step, const Tensors& state, const Tensors& x, Probe& probe);

/// Whether this thread is inside `record`.
bool is_recording();

/// Why no kernel can take the tensor, or nothing.
std::string obstacle_in(const at::Tensor& tensor);

/// Why no kernel can stand for ops in this thread's present modes, or nothing.
std::string obstacle_in_modes();

}  // namespace loopfuse::detail
