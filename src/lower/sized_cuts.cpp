#include "lower/sized_cuts.h"

namespace loopfuse {
namespace {

/// A vector, laid along one axis of `shape`.
Value along(Value vector, int axis, const Shape& shape) {
  Shape line(shape.size(), 1);
  line[axis] = shape[axis];
  return broadcast(reshape(vector, line), shape);
}

}  // namespace

Value gathered_slice(Value whole, int axis, const Shape& shape, Value start, Value step) {
  const Value index = start + step * iota(whole.graph(), shape[axis]);
  return gather(whole, along(check_index(index, whole.size(axis)), axis, shape), axis);
}

Value gathered_concat(const Values& parts, const Values& lengths, int axis, const Shape& shape) {
  Value position = iota(parts[0].graph(), shape[axis]);  // from the start of the current part
  Value joined;
  for (size_t i = 0; i < parts.size(); ++i) {
    Value spread;
    if (parts[i].op() == Op::Constant) {
      spread = constant(position.graph(), parts[i].node().number, parts[i].dtype(), shape);
    } else if (parts[i].size(axis) == 1) {
      spread = broadcast(parts[i], shape);
    } else {
      const Value inside = minimum(maximum(position, 0), lengths[i] - 1);
      spread = gather(parts[i], along(inside, axis, shape), axis);
    }
    joined = joined ? where(along(position >= 0, axis, shape), spread, joined) : spread;
    position = position - lengths[i];
  }
  return joined;
}

Value gathered_window(Value whole, const Node& window) {
  const int axis = window.axis();
  const Shape pairs{window.shape[axis], window.shape[axis + 1]};  // within a window, and of it
  const Value index =
      positions(whole.graph(), pairs, 0) * static_cast<double>(window.attributes[2]) +
      positions(whole.graph(), pairs, 1) * static_cast<double>(window.attributes[1]);
  Shape flat = whole.shape();
  flat[axis] = element_count(pairs);
  return reshape(gather(whole, along(reshape(index, {flat[axis]}), axis, flat), axis),
                 window.shape);
}

}  // namespace loopfuse
