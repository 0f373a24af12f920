#include "lower/composites.h"

#include <algorithm>

namespace loopfuse {
namespace {

/// Where `bound` replaces the value. A bound that is NaN always does.
Value or_undefined(Value beyond, Value bound) {
  const bool is_ordinary = bound.op() == Op::Constant && is_number(bound, bound.node().number);
  return is_ordinary ? beyond : beyond | is_nan(bound);
}

/// The shift keeps `exp` in range. It cancels, so it needs no gradient.
Value below_maximum(Value x, int axis) { return x - max(detach(x), {axis}); }

}  // namespace

bool is_number(Value x, double number) {
  return x.op() == Op::Constant && x.node().number == number;
}

Shape extents(const Shape& shape, int first, int last) {
  return {shape.begin() + first, shape.begin() + last};
}

Ints axis_range(int first, int last) {
  Ints axes(last - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Value relu(Value x) { return where(x <= 0, 0, x); }

Value clamp(Value x, Value low, Value high) {
  if (low && high && low.op() != Op::Constant) {
    // PyTorch gives no gradient to a lower bound that meets the upper one.
    low = where(equal(low, high), with_tangent_of(detach(low), low), low);
  }
  if (low) {
    x = where(or_undefined(x < low, low), low, x);
  }
  return high ? where(or_undefined(x > high, high), high, x) : x;
}

// Each side is smooth up to zero, where `minimum` and `abs` would lose the second derivative.
Value log_sigmoid(Value x) { return where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x))); }

Value norm_root(Value x) {
  const Value is_zero = equal(x, 0);
  return where(is_zero, 0, sqrt(where(is_zero, 1, x)));
}

/// Scaled, so that no square overflows or vanishes.
Value hypot(Value a, Value b) {
  const Value largest = detach(maximum(abs(a), abs(b)));
  const Value scale = where(equal(largest, 0) | equal(largest, kInfinity), 1, largest);
  return scale * norm_root((a / scale) * (a / scale) + (b / scale) * (b / scale));
}

Value logaddexp(Value a, Value b) {
  // As in `log_sigmoid`, a tie goes to one side. Equal infinities have no difference.
  const Value is_ordered = a < b;
  const Value smooth = where(is_ordered, b, a);
  const Value is_infinite = equal(a, b) & equal(abs(a), kInfinity);
  const Value gap = where(is_infinite, 0, where(is_ordered, a, b) - smooth);
  return where(is_infinite, maximum(a, b), smooth) + log1p(exp(gap));
}

Value times(Value x, Value weight) { return weight ? x * weight : x; }

Value squeeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + axis);
  return reshape(x, shape);
}

Value flatten(Value x, int first, int last) {
  Shape shape = extents(x.shape(), 0, first);
  shape.push_back(element_count(extents(x.shape(), first, last)));
  return reshape(x, joined(shape, extents(x.shape(), last, x.rank())));
}

Value flip(Value x, int axis) { return slice(x, axis, x.size(axis) - 1, x.size(axis), -1); }

Value repeat_axis(Value x, int axis, int64_t count, bool each_element) {
  if (count == 1) {
    return x;
  }
  const int added = each_element ? axis + 1 : axis;
  Shape shape = x.shape();
  shape.insert(shape.begin() + added, count);
  return flatten(broadcast(unsqueeze(x, added), shape), axis, axis + 2);
}

Value pad_or_crop(Value x, int axis, int64_t before, int64_t after, Operand fill) {
  const int64_t extent = x.size(axis) + before + after;
  const Value padded =
      pad(x, axis, std::max<int64_t>(before, 0), std::max<int64_t>(after, 0), fill);
  return slice(padded, axis, std::max<int64_t>(-before, 0), extent);
}

Value per_channel(Value vector, int rank) {
  return vector ? reshape(vector, joined({vector.elements()}, Shape(rank - 2, 1))) : vector;
}

int64_t count_along(Value x, const Ints& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) {
    count *= x.shape().at(axis);
  }
  return count;
}

Value mean(Value x, const Ints& axes) {
  return sum(x, axes) / static_cast<double>(count_along(x, axes));
}

/// Multiplies halves together, which needs no division and so is right at zeros.
Value prod(Value x, const Ints& axes) {
  for (const int64_t wide_axis : axes) {
    const auto axis = static_cast<int>(wide_axis);
    while (x.size(axis) > 1) {
      x = pad(x, axis, 0, x.size(axis) % 2, 1);
      const int64_t half = x.size(axis) / 2;
      x = slice(x, axis, 0, half) * slice(x, axis, half, half);
    }
  }
  return x;
}

Value sum_to(Value x, const Shape& shape) {
  x = broadcast(x, broadcast_shapes(x.shape(), shape));
  const int added = x.rank() - count_of(shape);
  Ints axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] == 1) {
      axes.push_back(axis);
    }
  }
  return reshape(sum(x, axes), shape);
}

Value argmax(Value x, int axis) {
  x = detach(x);
  Value wins = equal(x, max(x, {axis}));
  if (is_float(x.dtype())) {
    wins = wins | is_nan(x);
  }
  const Value position = positions(x.graph(), x.shape(), axis);
  return -max(-where(wins, position, static_cast<double>(x.size(axis))), {axis});
}

Value pick(Value x, Value position, int axis) {
  return sum(where(equal(positions(x.graph(), x.shape(), axis), position), x, 0), {axis});
}

Value softmax(Value x, int axis) {
  const Value weights = exp(below_maximum(x, axis));
  return weights / sum(weights, {axis});
}

Value masked_softmax(Value x, int axis) {
  const Value is_masked = equal(max(detach(x), {axis}), -kInfinity);
  return where(is_masked, 0, softmax(where(is_masked, 0, x), axis));
}

Value log_softmax(Value x, int axis) {
  const Value shifted = below_maximum(x, axis);
  return shifted - log(sum(exp(shifted), {axis}));
}

Value as_batch(Value matrices, const Shape& batch) {
  const Shape matrix = extents(matrices.shape(), matrices.rank() - 2, matrices.rank());
  return flatten(broadcast(matrices, joined(batch, matrix)), 0, count_of(batch));
}

Value product(Value a, Value b) {
  if (b.rank() == 1) {
    const Value column = product(a, unsqueeze(b, 1));
    return squeeze(column, column.rank() - 1);
  }
  if (b.rank() == 2) {
    const Shape shape = joined(extents(a.shape(), 0, a.rank() - 1), {b.size(1)});
    return reshape(matmul(flatten(a, 0, a.rank() - 1), b), shape);
  }
  if (a.rank() == 1) {
    return squeeze(product(unsqueeze(a, 0), b), b.rank() - 2);
  }
  const Shape batch =
      broadcast_shapes(extents(a.shape(), 0, a.rank() - 2), extents(b.shape(), 0, b.rank() - 2));
  return reshape(matmul(as_batch(a, batch), as_batch(b, batch)),
                 joined(batch, {a.size(-2), b.size(-1)}));
}

Value linear(Value x, Value weight, Value bias) {
  return plus(product(x, weight.rank() == 2 ? transpose(weight) : weight), bias);
}

}  // namespace loopfuse
