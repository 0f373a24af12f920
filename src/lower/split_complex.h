#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Writes each complex value as a real one, with an axis for its two parts in front. No later pass
/// then needs to know of complex numbers, and the gradients of the parts are the parts of PyTorch's
/// gradient.
Loop split_complex(const Loop& loop);

}  // namespace loopfuse
