#pragma once

#include "ir/value.h"

// What the rules that take a tensor of positions share.
namespace loopfuse {

/// Python's indexing counts a negative position from the end; `gather` and its kin reject one.
Value wrapped_index(Value index, int64_t extent);
/// Spreads a checked index over every element of the slices that it selects along `axis`.
Value spread(Value index, Shape shape, int axis);
/// The table with `axis` replaced by the axes of a checked index.
Value take(Value table, int axis, Value index);
/// `base` with `values` stored, or added, at a checked index of the same shape.
Value put(Value base, int axis, Value index, Value values, bool add);
/// The leading corner of `x`, as large as `shape` except along `kept`.
Value corner(Value x, const Shape& shape, int kept = -1);

}  // namespace loopfuse
