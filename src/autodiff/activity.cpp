#include "autodiff/activity.h"

namespace loopfuse {
namespace {

/// Floods along the edges that gradients cross, forwards in time or backwards.
NodeSet flood(const Loop& loop, const std::vector<Port>& ports, const PortSet& chosen,
              bool forwards) {
  const Graph& graph = loop.graph;
  std::vector<std::vector<Id>> neighbours(graph.size());
  const auto connect = [&](Id from, Id to) {
    neighbours[forwards ? from : to].push_back(forwards ? to : from);
  };
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    for (const Id operand : differentiable_operands(graph, node)) {
      connect(operand, id);
    }
    if (node.op == Op::State || node.op == Op::Final) {
      const Carry& carry = loop.carries.at(node.attributes[0]);
      connect(carry.next, id);
      if (node.op == Op::State) {
        connect(carry.initial, id);
      }
    }
  }
  std::vector<Id> pending;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (chosen.at(i)) {
      pending.push_back(ports[i].node);
    }
  }
  NodeSet reached(graph.size());
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (!reached[id] && is_float(graph[id].dtype)) {
      reached[id] = true;
      pending.insert(pending.end(), neighbours[id].begin(), neighbours[id].end());
    }
  }
  return reached;
}

/// Lowering gives what it makes of these a gradient of its own.
bool is_nonlinear_scatter(const Node& node) {
  return node.op == Op::Scatter && combine_of(node) > Combine::Add;
}

}  // namespace

std::vector<Id> differentiable_operands(const Graph& graph, const Node& node) {
  std::vector<Id> operands;
  if (node.op == Op::Custom) {
    const CustomParts parts(node);
    operands.assign(parts.inputs.begin(), parts.inputs.end());
  } else if (info(node.op).vjp != kNoDerivative && !is_nonlinear_scatter(node)) {
    operands = node.operands;
  }
  std::erase_if(operands, [&](Id operand) { return !is_float(graph[operand].dtype); });
  return operands;
}

NodeSet influenced_by(const Loop& loop, const PortSet& inputs) {
  return flood(loop, loop.inputs, inputs, /*forwards=*/true);
}

PortSet differentiable_outputs(const Loop& loop, const PortSet& inputs) {
  const NodeSet active = influenced_by(loop, inputs);
  PortSet outputs;
  for (const Port& port : loop.outputs) {
    outputs.push_back(active[port.node]);
  }
  return outputs;
}

NodeSet influencing(const Loop& loop, const PortSet& outputs) {
  return flood(loop, loop.outputs, outputs, /*forwards=*/false);
}

}  // namespace loopfuse
