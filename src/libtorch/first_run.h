#pragma once

#include "libtorch/launch.h"

// A GPU kernel is trusted once it has agreed with libtorch on a few steps of real inputs. The
// checks look for a broken kernel, driver or library, so they allow for far more than rounding.
// They throw BuildError, and do nothing on the CPU.

namespace loopfuse::detail {

void require_right_values(const Launch& launch, const Tensors& inputs);

/// For a gradient of just the `given` results.
void require_right_gradients(const Launch& launch, const Tensors& inputs,
                             const std::vector<bool>& given);

}  // namespace loopfuse::detail
