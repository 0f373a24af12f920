#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Has each element of an Unwindow, or of a long Scatter, fetch its own terms. Writes that may
/// collide have to take turns, which would leave most of a GPU idle. A Scatter's index is sorted
/// for that, as seldom as it changes, and its terms keep their order. Run after autodiff.
Loop gather_scatters(const Loop& loop);

}  // namespace loopfuse
