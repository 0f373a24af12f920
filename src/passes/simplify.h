#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Drops the markers that only autodiff reads (Detach and Custom), and reads slices of a
/// concatenation from its parts, so that they stay in registers.
Loop simplify(const Loop& loop);

}  // namespace loopfuse
