#pragma once

#include "libtorch/compiled_trace.h"

namespace loopfuse::detail {

/// A compiled step, with all that one call needs to run it.
struct CapturedLoop {
  CompiledTrace compiled;
  Tensors captured;
};

/// Runs every step in the kernel, as one node of libtorch's autograd. Throws BuildError if a GPU
/// kernel fails its first run or its launch.
StepResult run_fused(const CapturedLoop& loop, const Tensors& init, const Tensors& xs,
                     bool reverse);

}  // namespace loopfuse::detail
