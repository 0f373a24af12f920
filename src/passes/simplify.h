#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Drops the markers that only autodiff reads (Detach and Custom) and choices between equals, and
/// reads slices of a concatenation from its parts, so that they stay in registers. Run it last: it
/// uses Detach to have short repeating patterns written out.
Loop simplify(const Loop& loop);

}  // namespace loopfuse
