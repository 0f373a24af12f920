#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Turns `f(a + b).chunk(4)` into four `f(a_i + b_i)`. The parts then have the shape of the
/// arithmetic that uses them, so they stay in its registers and spare a pass over memory.
Loop sink_slices(const Loop& loop);

}  // namespace loopfuse
