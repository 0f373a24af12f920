#include <algorithm>

#include "ir/error.h"
#include "ir/loop.h"
#include "ir/text.h"

namespace loopfuse {
namespace {

bool same_type(const Node& a, const Node& b) { return a.dtype == b.dtype && a.shape == b.shape; }

bool agree_off_axis(Shape a, const Shape& b, int axis) {
  if (a.size() != b.size()) {
    return false;
  }
  a.at(axis) = b.at(axis);
  return a == b;
}

bool stretches_to(const Shape& small, const Shape& large) {
  return std::ranges::equal(small, large, [](int64_t a, int64_t b) { return a == 1 || a == b; });
}

bool elementwise_fits(const Graph& graph, const Node& node) {
  const DType common = graph[node.operands.back()].dtype;
  for (int i = 0; i < count_of(node.operands); ++i) {
    const Node& operand = graph[node.operands[i]];
    const bool is_condition = (node.op == Op::Where || node.op == Op::Branch) && i == 0;
    const DType wanted = is_condition ? DType::Bool : common;
    if (operand.shape != node.shape || operand.dtype != wanted) {
      return false;
    }
  }
  return true;
}

bool operands_fit(const Graph& graph, const Node& node) {
  if (node.kind() == OpKind::Elementwise) {
    return elementwise_fits(graph, node);
  }
  const Node& first = graph[node.operands[0]];
  const Node& last = graph[node.operands.back()];
  switch (node.op) {
    case Op::Reshape:
    case Op::Permute:
      return first.elements() == node.elements();
    case Op::Broadcast:
      return stretches_to(first.shape, node.shape);
    case Op::Sum:
    case Op::Max:
      return stretches_to(node.shape, first.shape);
    case Op::Slice: {
      const int64_t start = node.attributes[1];
      const int64_t end = start + (node.shape[node.axis()] - 1) * node.attributes[2];
      return std::min(start, end) >= 0 && std::max(start, end) < first.shape[node.axis()];
    }
    case Op::Concat:
      return std::ranges::all_of(node.operands, [&](Id part) {
        return graph[part].dtype == node.dtype &&
               agree_off_axis(graph[part].shape, node.shape, node.axis());
      });
    case Op::Gather:
    case Op::Scatter:
      return last.dtype == DType::Int64 && agree_off_axis(first.shape, node.shape, node.axis()) &&
             last.shape == (node.op == Op::Gather ? node.shape : first.shape);
    case Op::Matmul:
      return (node.rank() == 2 || (node.rank() == 3 && first.shape[0] == last.shape[0])) &&
             first.dtype == last.dtype && first.rank() == last.rank() &&
             first.shape.back() == last.shape[last.rank() - 2];
    case Op::Total:
      return std::ranges::all_of(node.operands, [&](Id x) { return same_type(graph[x], node); });
    default:
      return true;
  }
}

bool well_formed(const Graph& graph, Id id) {
  const Node& node = graph[id];
  const int arity = info(node.op).arity;
  if (arity == kVariadic ? node.operands.empty() : arity != count_of(node.operands)) {
    return false;
  }
  if (std::ranges::any_of(node.operands,
                          [&](Id operand) { return operand < 0 || operand >= id; })) {
    return false;
  }
  return node.operands.empty() || operands_fit(graph, node);
}

}  // namespace

void verify(const Loop& loop, std::string_view stage) {
  const auto require = [&](bool holds, std::string_view what, Id id) {
    if (!holds) {
      throw InternalError(
          text("after {}, {} %{} is malformed in\n{}", stage, what, id, print(loop)));
    }
  };
  const Graph& graph = loop.graph;
  const NodeSet live = live_nodes(loop);
  for (Id id = 0; id < graph.size(); ++id) {
    require(!live[id] || well_formed(graph, id), "node", id);
    if (live[id] && graph[id].op == Op::State) {
      require(std::ranges::count(loop.carries, id, &Carry::state) == 1, "state", id);
    }
  }
  for (const Carry& carry : loop.carries) {
    const Node& state = graph[carry.state];
    require(same_type(state, graph[carry.initial]) && same_type(state, graph[carry.next]) &&
                graph[carry.initial].level < Level::Step,
            "carry", carry.state);
  }
  for (const Port& port : loop.outputs) {
    require(graph[port.node].level <= port.level, "output", port.node);
  }
}

}  // namespace loopfuse
