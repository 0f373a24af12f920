#include "passes/shape_products.h"

#include <algorithm>

namespace loopfuse {
namespace {

constexpr int64_t kTinyProduct = 512;  // multiply-adds that take less time than a call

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

/// Whether the weight has so few columns, or so few rows, that a tile's work would be mostly waste.
bool is_thin_weight(Value weight) {
  constexpr int64_t kFewColumns = 3;
  const bool has_contiguous_columns = weight.size(-1) == 1 || weight.op() == Op::Permute;
  const bool has_long_columns = weight.size(-2) >= kVectorElements;
  return weight.size(-2) == 1 ||
         (weight.size(-1) <= kFewColumns && has_contiguous_columns && has_long_columns);
}

/// Whether a weight on the left is better packed on the right, where a block of rows shares it.
bool gains_from_swapping(Value weight, Value data) {
  constexpr int64_t kDeepEnough = 128;  // to pay for reading the result across its rows
  const int64_t columns = weight.size(-1) >= kDeepEnough ? 4 * kVectorElements : kVectorElements;
  return data.size(-1) < std::min(columns, weight.size(-2));
}

/// Keeps a transposition outermost, where autodiff can absorb it.
Value rows_of(Value weight, int64_t start, int64_t count) {
  if (is_transposition(weight)) {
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
  const NodeSet is_term = terms_of_totals(loop);  // those are stacked over steps and rows
  return remove_dead_nodes(rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (node.op != Op::Matmul || node.level == Level::Shared || is_term[id]) {
      return Value();
    }
    const Value a(graph, node.operands[0]);
    const Value b(graph, node.operands[1]);
    if (a.size(-1) == 1 && b.size(-1) == 1) {
      return a * b;
    }
    if (b.level() == Level::Shared && is_thin_weight(b)) {
      return multiply_and_sum(a, b);
    }
    if (b.level() == Level::Shared) {
      return mixes_input_and_state(loop.graph[id].operands[0]) ? product_by_parts(a, b) : Value();
    }
    const bool is_tiny = node.elements() * a.size(-1) <= kTinyProduct;
    if (a.level() == Level::Shared && gains_from_swapping(a, b)) {
      return transpose(matmul(transpose(b), transpose(a)));
    }
    const bool is_thin =
        a.level() != Level::Shared && std::min({a.size(-2), a.size(-1), b.size(-1)}) == 1;
    return is_tiny || is_thin ? multiply_and_sum(a, b) : Value();
  }));
}

Loop inline_small_products(const Loop& loop) {
  constexpr int64_t kMostWeightBytes = 32 << 10;
  const NodeSet recurrent =
      downstream_of(loop.graph, [&](Id id) { return loop.graph[id].op == Op::State; });
  return remove_dead_nodes(rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (node.op != Op::Matmul || !recurrent[id] || node.elements() != node.shape.back()) {
      return Value();
    }
    const Value weight(graph, node.operands[1]);
    if (weight.level() != Level::Shared || weight.node().bytes() > kMostWeightBytes) {
      return Value();
    }
    const Value by_rows = detach(weight);  // a copy, which is made once
    return sum(transpose({graph, node.operands[0]}) * by_rows, {node.rank() - 2});
  }));
}

Loop shape_totals(const Loop& loop) {
  return remove_dead_nodes(rewrite(loop, [](Graph& graph, Node& node, Id) {
    const auto transposes_the_larger = [&](Id id) {
      const Value term(graph, id);
      return term.op() == Op::Matmul && is_transposition(term.operand(1)) &&
             !is_transposition(term.operand(0)) && term.size(-2) < term.size(-1) &&
             2 * term.size(-2) > kVectorElements;
    };
    if (node.op != Op::Total || !std::ranges::all_of(node.operands, transposes_the_larger)) {
      return Value();
    }
    for (Id& id : node.operands) {
      const Value term(graph, id);
      id = matmul(transpose(term.operand(1)), transpose(term.operand(0))).id();
    }
    node.shape = graph[node.operands[0]].shape;
    return transpose(build(graph, node));
  }));
}

}  // namespace loopfuse
