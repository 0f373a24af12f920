#pragma once

#include "embedding/compiled_step.h"
#include "libtorch/trace.h"

namespace loopfuse::detail {

/// A compiled step, with all that one call needs to run it.
struct FusedLoop {
  CompiledStep step;
  Trace trace;
  Tensors captured;
};

/// Runs every step in the kernel, as one node of libtorch's autograd.
StepResult run_fused(FusedLoop loop, const Tensors& init, const Tensors& xs, int64_t steps,
                     bool reverse);

Tensors concatenated(std::initializer_list<Tensors> parts);

}  // namespace loopfuse::detail
