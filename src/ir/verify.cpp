#include <algorithm>

#include "ir/checks.h"
#include "ir/error.h"
#include "ir/loop.h"
#include "ir/text.h"

namespace loopfuse {
namespace {

bool well_formed(const Graph& graph, Id id) {
  const Node& node = graph[id];
  const int arity = info(node.op).arity;
  const bool lacks_operands = node.operands.empty() && node.op != Op::Host;
  if (arity == kVariadic ? lacks_operands : arity != count_of(node.operands)) {
    return false;
  }
  if (std::ranges::any_of(node.operands,
                          [&](Id operand) { return operand < 0 || operand >= id; })) {
    return false;
  }
  return info(node.op).check(graph, node);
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
    const bool keeps_type = checks::same_type(state, graph[carry.initial]) &&
                            checks::same_type(state, graph[carry.next]);
    require(keeps_type && graph[carry.initial].level < Level::Step, "carry", carry.state);
  }
  for (const Port& port : loop.outputs) {
    require(graph[port.node].level <= port.level, "output", port.node);
  }
}

}  // namespace loopfuse
