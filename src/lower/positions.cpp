#include "lower/positions.h"

#include "lower/composites.h"

namespace loopfuse {

Value wrapped_index(Value index, int64_t extent) {
  return check_index(where(index < 0, index + static_cast<double>(extent), index), extent);
}

Value spread(Value index, Shape shape, int axis) {
  shape[axis] = index.elements();
  Shape line(shape.size(), 1);
  line[axis] = index.elements();
  return broadcast(reshape(index, line), shape);
}

Value take(Value table, int axis, Value index) {
  const Shape shape = joined(joined(extents(table.shape(), 0, axis), index.shape()),
                             extents(table.shape(), axis + 1, table.rank()));
  return reshape(gather(table, spread(index, table.shape(), axis), axis), shape);
}

Value put(Value base, int axis, Value index, Value values, bool add) {
  if (base.dtype() == DType::Bool) {
    return put(cast(base, DType::Int64), axis, index, cast(values, DType::Int64), add) > 0;
  }
  const Value placed =
      scatter(values, index, axis, base.size(axis), add ? Combine::Add : Combine::Assign);
  if (add) {
    return base + placed;
  }
  const Value ones = constant(base.graph(), 1, real_type(base.dtype()), values.shape());
  const Value hit = scatter(ones, index, axis, base.size(axis), Combine::Assign);
  return where(hit > 0, placed, base);
}

Value corner(Value x, const Shape& shape, int kept) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = axis == kept ? x : slice(x, axis, 0, shape.at(axis));
  }
  return x;
}

}  // namespace loopfuse
