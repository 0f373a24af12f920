#pragma once

// Pieces that the rules of several files are written in.

#include <limits>

#include "ir/value.h"

namespace loopfuse {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_number(Value x, double number);
/// The shape's extents from `first` up to, but not including, `last`.
Shape extents(const Shape& shape, int first, int last);
Ints axis_range(int first, int last);

Value relu(Value x);
/// Either bound may be empty. A value that is on a bound keeps its gradient.
Value clamp(Value x, Value low, Value high);
Value log_sigmoid(Value x);
/// A square root whose gradient at zero is zero, as that of a norm is.
Value norm_root(Value x);
Value hypot(Value a, Value b);
Value logaddexp(Value a, Value b);
/// `x * weight`, unless the weight is empty.
Value times(Value x, Value weight);

Value squeeze(Value x, int axis);
/// Merges the axes from `first` up to, but not including, `last`.
Value flatten(Value x, int first, int last);
Value flip(Value x, int axis);
/// Repeats each element of an axis, or else the axis as a whole.
Value repeat_axis(Value x, int axis, int64_t count, bool each_element);
/// `pad`, where a negative amount crops.
Value pad_or_crop(Value x, int axis, int64_t before, int64_t after, Operand fill = 0);
/// Reshapes a vector so that it broadcasts along axis 1 of a tensor of this rank.
Value per_channel(Value vector, int rank);

int64_t count_along(Value x, const Ints& axes);
Value mean(Value x, const Ints& axes);
Value prod(Value x, const Ints& axes);
/// Undoes broadcasting.
Value sum_to(Value x, const Shape& shape);
/// The first position of the maximum, or of a NaN.
Value argmax(Value x, int axis);
/// The element at `position`, which is known to be in range and has extent one along `axis`.
Value pick(Value x, Value position, int axis);
Value softmax(Value x, int axis);
/// As `softmax`, but a row of -inf gives zeros.
Value masked_softmax(Value x, int axis);
Value log_softmax(Value x, int axis);

/// Broadcasts matrices to a batch shape, and gives that one axis.
Value as_batch(Value matrices, const Shape& batch);
/// torch.matmul, at any ranks.
Value product(Value a, Value b);
Value linear(Value x, Value weight, Value bias);

}  // namespace loopfuse
