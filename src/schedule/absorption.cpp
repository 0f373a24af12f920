#include "schedule/absorption.h"

#include <algorithm>

namespace loopfuse {
namespace {

bool is_reordering(const Node& node) { return node.op == Op::Reshape || node.op == Op::Permute; }

bool is_placed(const Node& node) { return node.op == Op::Scatter || node.op == Op::Unprefix; }

/// Whether `user` can have `part` written into its own array.
bool can_absorb(const Node& user, const Node& part) {
  const bool adds = part.op == Op::Matmul || part.op == Op::Unprefix ||
                    (part.op == Op::Scatter && combine_of(part) == Combine::Add);
  return user.op == Op::Total ? adds : user.op == Op::Concat && part.op == Op::Concat;
}

}  // namespace

Absorption find_absorption(const Graph& graph, const NodeSet& live, const Users& users,
                           bool folds) {
  Absorption found{.absorbed = NodeSet(graph.size()), .spreads = {}};
  NodeSet& absorbed = found.absorbed;
  NodeSet goes_into_history(graph.size());
  const auto is_stored = [&](Id user) {
    return user >= 0 &&
           (graph[user].op == Op::Update ? placed_by(graph, user).has_value()
                                         : is_reordering(graph[user]) && goes_into_history[user]);
  };
  for (Id id = count_of(live) - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (!live[id]) {
      continue;
    }
    if (node.op == Op::Unwindow && folds && !absorbed[id]) {
      const Spread& spread = found.spreads[id] = trace_spread(graph, users, id);
      for (const Id passed : spread.passed) {
        absorbed[passed] = true;
      }
    }
    for (const Id operand : node.operands) {
      if (can_absorb(node, graph[operand]) && users[operand].size() == 1) {
        absorbed[operand] = true;
      }
    }
    goes_into_history[id] =
        (is_placed(node) || is_reordering(node)) && std::ranges::all_of(users[id], is_stored);
    absorbed[id] = absorbed[id] || goes_into_history[id];
  }
  return found;
}

std::optional<std::pair<Id, Access>> placed_by(const Graph& graph, Id update) {
  Id id = graph[update].operands[1];
  std::optional<Access> target = Access{.strides = contiguous_strides(graph[update].shape)};
  for (; target && is_reordering(graph[id]); id = graph[id].operands[0]) {
    target = access_of_operand(graph, graph[id], *target);
  }
  if (!target || !is_placed(graph[id])) {
    return std::nullopt;
  }
  return std::pair(id, *target);
}

}  // namespace loopfuse
