#include "autodiff/backward.h"

#include <algorithm>
#include <map>

#include "autodiff/min_cut.h"
#include "autodiff/reverse_walk.h"
#include "ir/demand.h"

namespace loopfuse {
namespace {

/// For each version of a history that backward is given whole: the input that holds it.
std::map<Id, Id> given_histories(const Loop& forward, Depth depth) {
  std::map<Id, Id> inputs;
  if (depth == Depth::Again) {
    return inputs;  // a stage gets nothing from forward but a tape
  }
  for (const auto& [input, output] : returned_histories(forward)) {
    const Node& last = forward.graph[forward.outputs[output].node];
    for (const Id version : versions_of(forward.graph, forward.carries[last.attributes[0]])) {
      inputs[version] = forward.inputs[input].node;
    }
  }
  return inputs;
}

}  // namespace

std::vector<Id> choose_tape(const Loop& forward, const PortSet& wanted, Depth depth) {
  const Given all(PortSet(forward.outputs.size(), true));
  const Loop joint = walk_in_reverse(forward, wanted, all, depth).loop;
  const NodeSet live = live_nodes(joint);
  const Id boundary = forward.graph.size();
  CutProblem problem(boundary);
  const auto need = [&](Id id) {
    if (id < boundary) {
      problem.sinks.push_back(id);
    }
  };
  for (Id id = boundary; id < joint.graph.size(); ++id) {
    if (live[id]) {
      std::ranges::for_each(joint.graph[id].operands, need);
    }
  }
  std::ranges::for_each(joint.outputs, need, &Port::node);
  std::ranges::for_each(joint.carries, need, &Carry::next);

  const NodeSet histories = history_nodes(forward);
  const std::map<Id, Id> given_whole = given_histories(forward, depth);
  // To tape one side of a branch, forward would have to compute it at every step.
  const std::vector<Premise> sides = sides_of(forward);
  NodeSet awaits_gradient(boundary);  // in a rule that another rule applies
  // Backward may add up a side's sums in another order. What follows the branch must have forward's
  // bits all the same, or a maximum would equal none of its elements.
  NodeSet rounds_otherwise(boundary);
  constexpr int64_t kProhibitiveBytes = int64_t{1} << 44;
  for (Id id = 0; id < boundary; ++id) {
    const Node& node = forward.graph[id];
    // The odd byte breaks a tie in favour of the array behind a view.
    problem.cost[id] = node.bytes() + (node.kind() == OpKind::View ? 1 : 0);
    if (histories[id]) {
      if (!given_whole.contains(id)) {
        problem.cost[id] = kProhibitiveBytes;  // so what is read from it is taped
        problem.sources.push_back(id);
      }
      continue;
    }
    const auto is_in_rule = [&](Id operand) -> bool { return awaits_gradient[operand]; };
    awaits_gradient[id] =
        node.op == Op::Cotangent || std::ranges::any_of(value_operands(node), is_in_rule);
    // Its rule may read any value, so backward cannot compute it again with the rule intact.
    if (depth == Depth::Again && node.op == Op::Custom && node.level == Level::Step &&
        !awaits_gradient[id]) {
      problem.sources.push_back(id);
      continue;
    }
    const auto is_inexact = [&](Id operand) -> bool { return rounds_otherwise[operand]; };
    const bool must_be_taped =
        node.level == Level::Step && (info(node.op).recompute == Recompute::Costly ||
                                      std::ranges::any_of(value_operands(node), is_inexact));
    if (awaits_gradient[id] || (!sides[id].empty() && node.op != Op::Host)) {
      problem.cost[id] = kProhibitiveBytes;
      rounds_otherwise[id] = must_be_taped && !awaits_gradient[id];
    } else if (must_be_taped) {
      problem.sources.push_back(id);
      continue;
    }
    for (const Id operand : value_operands(node)) {
      problem.edges.emplace_back(operand, id);
    }
  }
  return min_cut(problem);
}

Backward differentiate(const Loop& forward, const PortSet& wanted, const Given& given,
                       const std::vector<Id>& tape, Depth depth) {
  Backward backward = walk_in_reverse(forward, wanted, given, depth, tape);
  Loop& loop = backward.loop;
  std::map<Id, Node> readers;
  for (const Id id : tape) {
    const Node& saved = forward.graph[id];
    loop.graph.set_origin(saved.origin);
    readers[id] = loop.add_input(saved.dtype, saved.shape, Level::Step).node();
  }
  for (const auto& [version, input] : given_histories(forward, depth)) {
    readers[version] = forward.graph[input];
  }
  loop = remove_dead_nodes(rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (readers.contains(id)) {
      return build(graph, readers[id]);
    }
    // A recomputed custom function must not keep alive what only its backward reads.
    const bool drops_rule = node.op == Op::Custom && depth == Depth::Once;
    return drops_rule ? Value(graph, node.operands[0]) : Value();
  }));
  return backward;
}

}  // namespace loopfuse
