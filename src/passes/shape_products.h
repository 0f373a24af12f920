#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Gives each matrix product the form that runs fastest: weights on the right, where they can
/// be packed once; `cat([x, h]) @ W` as two products, so that the input's can run ahead of the
/// recurrence; and thin products without weights as plain loops that fuse with their neighbours.
/// Run after split_rows, which tells weights from data.
Loop shape_products(const Loop& loop);

/// A product kernel must copy a right operand that is transposed. Where the left one is smaller,
/// as in the gradient of a convolution's filters, this sums the transposed product instead.
Loop shape_totals(const Loop& loop);

/// For a loop with a single row: a product of one vector with a small weight becomes a nest, since
/// calling a product kernel would take as long as its work. Run after `simplify`.
Loop inline_small_products(const Loop& loop);

}  // namespace loopfuse
