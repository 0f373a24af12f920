#include "passes/shape_products.h"

#include <algorithm>

namespace loopfuse {
namespace {

constexpr int64_t kVectorElements = 16;

Value multiply_and_sum(Value a, Value b) {
  const int last = a.rank();
  Shape shape = a.shape();
  shape.back() = b.size(-1);
  // Put the axis that is contiguous in the matrix operand innermost.
  const bool is_column = b.size(-1) == 1;
  if (a.size(-1) > 1 && (is_column ? a.op() != Op::Permute : b.op() == Op::Permute)) {
    return reshape(sum(unsqueeze(a, last - 1) * unsqueeze(transpose(b), last - 2), {last}), shape);
  }
  if (is_column) {
    return reshape(sum(transpose(a) * b, {last - 2}), shape);
  }
  return reshape(sum(unsqueeze(a, last) * unsqueeze(b, last - 2), {last - 1}), shape);
}

/// Keeps a transposition outermost, where autodiff can absorb it.
Value rows_of(Value weight, int64_t start, int64_t count) {
  if (weight.op() == Op::Permute && transpose(weight).id() == weight.operand(0).id()) {
    return transpose(slice(weight.operand(0), weight.rank() - 1, start, count));
  }
  return slice(weight, weight.rank() - 2, start, count);
}

Value product_by_parts(Value joined, Value weight) {
  Value product;
  int64_t start = 0;
  for (const Id id : joined.node().operands) {
    const Value part(joined.graph(), id);
    const Value term = matmul(part, rows_of(weight, start, part.size(-1)));
    product = product ? product + term : term;
    start += part.size(-1);
  }
  return product;
}

}  // namespace

Loop shape_products(const Loop& loop) {
  const NodeSet recurrent =
      downstream_of(loop.graph, [&](Id id) { return loop.graph[id].op == Op::State; });
  const auto mixes_input_and_state = [&](Id id) {
    const Node& node = loop.graph[id];
    return node.op == Op::Concat && node.axis() == node.rank() - 1 && recurrent[id] &&
           std::ranges::any_of(node.operands, [&](Id part) {
             return !recurrent[part] && loop.graph[part].shape.back() >= kVectorElements;
           });
  };
  return remove_dead_nodes(rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (node.op != Op::Matmul || node.level == Level::Shared) {
      return Value();
    }
    const Value a(graph, node.operands[0]);
    const Value b(graph, node.operands[1]);
    if (b.level() == Level::Shared) {
      return mixes_input_and_state(loop.graph[id].operands[0]) ? product_by_parts(a, b) : Value();
    }
    if (a.level() == Level::Shared) {
      const bool is_narrow = b.size(-1) < std::min(kVectorElements, a.size(-2));
      return is_narrow ? transpose(matmul(transpose(b), transpose(a))) : Value();
    }
    const bool is_thin = std::min({a.size(-2), a.size(-1), b.size(-1)}) == 1;
    return is_thin ? multiply_and_sum(a, b) : Value();
  }));
}

}  // namespace loopfuse
