#pragma once

#include "libtorch/compiled_trace.h"

// Builds kernels, and runs the trials that the core asks for (api/first_run.h). These throw
// BuildError.

namespace loopfuse::detail {

void prepare_forward(const CompiledTrace& compiled, const Tensors& inputs);

/// For a gradient of just the `given` results.
void prepare_backward(const CompiledTrace& compiled, const Tensors& inputs,
                      const std::vector<bool>& given);

}  // namespace loopfuse::detail
