#include "ir/matrices.h"

namespace loopfuse {

Value diagonal_offsets(Value matrices) {
  const Shape shape{matrices.size(-2), matrices.size(-1)};
  return positions(matrices.graph(), shape, 1) - positions(matrices.graph(), shape, 0);
}

Value triangle(Value matrices, Triangle side, int64_t offset) {
  const Value offsets = diagonal_offsets(matrices);
  const auto bound = static_cast<double>(offset);
  return where(side == Triangle::Lower ? offsets <= bound : offsets >= bound, matrices, 0);
}

Value order(Value keys, int64_t count, lf::Ordering ordering, bool is_descending) {
  return build(keys.graph(), {.op = Op::Order,
                              .operands = {keys.id()},
                              .dtype = DType::Int64,
                              .shape = {keys.size(0), 1, count},
                              .attributes = {static_cast<int64_t>(ordering), is_descending}});
}

Value cholesky(Value matrices) { return derive(Op::Cholesky, {matrices}, matrices.shape()); }

Value lu(Value matrices, bool must_be_regular) {
  const int64_t side = matrices.size(1);
  return derive(Op::Lu, {matrices}, {matrices.size(0), side + 1, side}, {must_be_regular});
}

Value substitute(Value matrices, Value right_sides, Triangle read) {
  return derive(Op::Substitute, {matrices, right_sides}, right_sides.shape(),
                {static_cast<int64_t>(read)});
}

Value lu_solve(Value matrices, Value factors, Value right_sides, bool is_transposed) {
  return derive(Op::LuSolve, {matrices, factors, right_sides}, right_sides.shape(),
                {is_transposed});
}

}  // namespace loopfuse
