#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Turns a reduction of many terms into several of few. At most one warp of a GPU works on each
/// element of a result, so the first stages need many elements. Run after autodiff.
Loop stage_reductions(const Loop& loop);

}  // namespace loopfuse
