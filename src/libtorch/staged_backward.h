#pragma once

#include <optional>

#include "libtorch/compiled_trace.h"

namespace loopfuse::detail {

/// Gradients from kernels that autograd can differentiate again. There are none on a GPU, for
/// complex tensors, or where the core cannot derive them. Throws BuildError.
std::optional<Tensors> backward_in_stages(const CompiledTrace& compiled, const Tensors& inputs,
                                          const Tensors& given);

}  // namespace loopfuse::detail
