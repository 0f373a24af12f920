#include "ir/demand.h"

namespace loopfuse {
namespace {

void add_parts(const Graph& graph, Id condition, bool holds, Premise& premise) {
  const Node& node = graph[condition];
  const bool needs_both = node.op == (holds ? Op::And : Op::Or);
  if (node.op == Op::Not) {
    add_parts(graph, node.operands[0], !holds, premise);
  } else if (needs_both || node.op == Op::Broadcast || node.op == Op::Reshape) {
    for (const Id operand : node.operands) {
      add_parts(graph, operand, holds, premise);
    }
  } else if (node.elements() == 1 && node.op != Op::Constant) {
    premise.emplace(condition, holds);
  }
}

}  // namespace

Premise premise_of_operand(const Graph& graph, const Node& node, int position) {
  Premise premise;
  if ((node.op == Op::Where || node.op == Op::Branch) && position > 0) {
    add_parts(graph, node.operands[0], position == 1, premise);
  }
  return premise;
}

Premise premise_of_nonzero(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.kind() == OpKind::View) {
    return premise_of_nonzero(graph, node.operands[0]);
  }
  if (node.op != Op::Where) {
    return {};
  }
  const Node& otherwise = graph[node.operands[2]];
  const bool is_zero = otherwise.op == Op::Constant && otherwise.number == 0;
  return is_zero ? premise_of_operand(graph, node, 1) : Premise();
}

std::vector<Premise> sides_of(const Loop& loop) {
  const Graph& graph = loop.graph;
  const NodeSet live = live_nodes(loop);
  std::vector<Demand> demands(graph.size());
  for (const Port& port : loop.outputs) {
    demands[port.node].add_use({});
  }
  for (const Carry& carry : loop.carries) {
    demands[carry.next].add_use({});
  }
  std::vector<Premise> sides(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    sides[id] = node.kind() != OpKind::Leaf ? demands[id].premise() : Premise();
    const std::span<const Id> operands = value_operands(node);
    for (int i = 0; live[id] && i < count_of(operands); ++i) {
      Premise premise = node.op == Op::Branch ? premise_of_operand(graph, node, i) : Premise();
      premise.insert(sides[id].begin(), sides[id].end());
      demands[operands[i]].add_use(premise);
    }
  }
  return sides;
}

void Demand::add_use(const Premise& premise) {
  if (!premise_) {
    premise_ = premise;
  }
  std::erase_if(*premise_, [&](const auto& part) { return !premise.contains(part); });
}

}  // namespace loopfuse
