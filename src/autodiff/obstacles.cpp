#include "autodiff/obstacles.h"

#include <algorithm>

namespace loopfuse {
namespace {

bool has_validity(const Node& node, Validity validity) {
  return node.op == Op::Custom && CustomParts(node).validity == validity;
}

}  // namespace

std::string obstacle_to_transforms(const Loop& loop) {
  const NodeSet live = live_nodes(loop);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    if (live[id] && node.op == Op::Host) {
      return "an operation that has no kernel";
    }
    if (live[id] && has_validity(node, Validity::PlainBackward)) {
      return "a `det` (though not `slogdet` or `logdet`)";
    }
    if (live[id] && node.op == Op::Scatter && combine_of(node) == Combine::Multiply) {
      return "a scatter that multiplies";
    }
    if (live[id] && node.op == Op::PowerOfTwo) {
      return "a cast to half precision";  // whose gradient is rounded too
    }
  }
  const bool has_moving_size =
      std::ranges::count(loop.graph.extents(), Level::Step, &Extent::level) > 0;
  return has_moving_size ? "an axis whose length changes from step to step" : "";
}

bool has_opaque_backward(const Loop& loop) {
  const NodeSet live = live_nodes(loop);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (live[id] && has_validity(loop.graph[id], Validity::FirstOrder)) {
      return true;
    }
  }
  return has_nonlinear_backward(loop);
}

bool has_nonlinear_backward(const Loop& loop) {
  const Graph& graph = loop.graph;
  const NodeSet live = live_nodes(loop);
  NodeSet is_gradient(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    if (live[id] && graph[id].op == Op::Custom) {
      for (const Id cotangent : CustomParts(graph[id]).cotangents) {
        is_gradient[cotangent] = graph[cotangent].attributes[0] != kOfOwnRule;
      }
    }
  }
  const auto carries_gradient = [&](Id id) -> bool { return is_gradient[id]; };
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto count = std::ranges::count_if(value_operands(node), carries_gradient);
    is_gradient[id] = is_gradient[id] || count > 0;
    const bool is_scaled = node.op == Op::Mul || node.op == Op::Matmul ||
                           (node.op == Op::Div && is_gradient[node.operands[0]]);
    const bool is_sum = node.op == Op::Add || node.op == Op::Sub || node.op == Op::Neg;
    const bool is_linear = is_sum || node.op == Op::Detach || (is_scaled && count == 1) ||
                           info(node.op).jvp == Tangent::Linear;
    if (live[id] && count > 0 && !is_linear) {
      return true;
    }
  }
  return false;
}

}  // namespace loopfuse
