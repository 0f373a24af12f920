#include "schedule/phases.h"

namespace loopfuse {
namespace {

NodeSet upstream_of(const Graph& graph, NodeSet reached) {
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (reached[id]) {
      for (const Id operand : graph[id].operands) {
        reached[operand] = true;
      }
    }
  }
  return reached;
}

bool gains_from_stacking(const Graph& graph, const Node& node, Dialect dialect) {
  if (node.level != Level::Step) {
    return false;
  }
  if (dialect == Dialect::Cuda) {
    const bool is_heavy = node.op == Op::Matmul || node.op == Op::Sum || node.op == Op::Max ||
                          node.kind() == OpKind::Routine;
    // Steps of different sizes would take a launch each.
    const auto has_fixed_size = [&](const Node& part) {
      return level_of(graph.extents(), part.shape) != Level::Step;
    };
    return is_heavy && has_fixed_size(node) && has_fixed_size(graph[node.operands[0]]);
  }
  const Level latest_weight = graph.extents().empty() ? Level::Row : Level::Shared;
  return node.op == Op::Matmul && graph[node.operands[1]].level <= latest_weight &&
         node.shape[node.rank() - 2] < kEnoughProductRows;
}

}  // namespace

std::vector<Phase> assign_phases(const Loop& loop, Dialect dialect) {
  const Graph& graph = loop.graph;
  const NodeSet after_steps = downstream_of(
      graph, [&](Id id) { return graph[id].op == Op::Total || graph[id].op == Op::Final; });
  const NodeSet recurrent = downstream_of(graph, [&](Id id) { return graph[id].op == Op::State; });

  NodeSet next_states(graph.size());
  for (const Carry& carry : loop.carries) {
    next_states[carry.next] = true;
  }
  const NodeSet feeds_back = upstream_of(graph, next_states);

  NodeSet stacked_inputs(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    stacked_inputs[id] = gains_from_stacking(graph, graph[id], dialect) && !recurrent[id];
  }
  const NodeSet ahead = upstream_of(graph, stacked_inputs);
  const NodeSet behind = downstream_of(graph, [&](Id id) {
    return gains_from_stacking(graph, graph[id], dialect) && recurrent[id] && !feeds_back[id];
  });

  std::vector<Phase> phases(graph.size(), Phase::Step);
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].level == Level::Shared) {
      phases[id] = after_steps[id] ? Phase::Finish : Phase::Setup;
    } else if (graph[id].level == Level::Row) {
      phases[id] = after_steps[id] ? Phase::End : Phase::Begin;
    } else if (ahead[id]) {
      phases[id] = Phase::Ahead;
    } else if (behind[id]) {
      phases[id] = Phase::Behind;
    }
  }
  return phases;
}

}  // namespace loopfuse
