#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Removes the extent at that position, which counts the entries that a mask selects. The loop then
/// computes all the entries, and masks the others wherever they could affect a selected one. So a
/// batch that shrinks still has independent rows, and runs on any back end. The extent's input,
/// which must be the last one, is removed too.
Loop mask_selection(Loop loop, int position);

}  // namespace loopfuse
