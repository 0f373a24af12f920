#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Gives each matrix product the form that runs fastest: weights on the right, where they can
/// be packed once; `cat([x, h]) @ W` as two products, so that the input's can run ahead of the
/// recurrence; and thin products without weights as plain loops that fuse with their neighbours.
/// Run after split_rows, which tells weights from data.
Loop shape_products(const Loop& loop);

}  // namespace loopfuse
