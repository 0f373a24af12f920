#pragma once

#include "ir/value.h"

// A slice, a concatenation or a window along an axis whose length only a run knows. Their gradients
// would need sums of such lengths, so each becomes a gather.
namespace loopfuse {

/// A run may be too short for the slice, which is then a fault.
Value gathered_slice(Value whole, int axis, const Shape& shape, Value start, Value step);

/// `lengths` are those of the parts along the axis.
Value gathered_concat(const Values& parts, const Values& lengths, int axis, const Shape& shape);

Value gathered_window(Value whole, const Node& window);

}  // namespace loopfuse
