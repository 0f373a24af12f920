#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Adds up long float32 sums in float64. One running total would lose the digits that PyTorch
/// keeps by adding in a cascade. Run after autodiff, which makes sums of its own.
Loop widen_sums(const Loop& loop);

}  // namespace loopfuse
