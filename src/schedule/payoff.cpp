#include "schedule/payoff.h"

#include <algorithm>

namespace loopfuse {
namespace {

// What PyTorch gets through in the time of one small call.
constexpr double kElementsPerCall = 8192;
constexpr double kMultiplyAddsPerCall = 100'000;

/// The elements of the states and scatters that a step writes whole.
int64_t rewritten_by(const Loop& loop, const NodeSet& live) {
  if (!loop.graph.extents().empty()) {
    return 0;  // a history is stored in place
  }
  int64_t elements = 0;
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    const bool is_next = std::ranges::count(loop.carries, id, &Carry::next) > 0;
    const bool is_whole = node.op == Op::Scatter || (is_next && node.kind() != OpKind::Leaf);
    elements += live[id] && node.level == Level::Step && is_whole ? node.elements() : 0;
  }
  return elements;
}

}  // namespace

LaunchCosts costs_of(const Loop& loop, const EagerStep& eager) {
  const Graph& graph = loop.graph;
  const NodeSet live = live_nodes(loop);
  int64_t multiply_adds = 0;
  for (Id id = 0; id < graph.size(); ++id) {
    if (const Node& node = graph[id]; live[id] && node.op == Op::Matmul) {
      const int64_t terms = graph[node.operands[0]].shape.back();
      multiply_adds += node.level == Level::Step ? node.elements() * terms : 0;
    }
  }
  const int64_t excess = std::max<int64_t>(rewritten_by(loop, live) - 2 * eager.elements, 0);
  return {.calls = static_cast<double>(eager.calls),
          .products = static_cast<double>(multiply_adds) / kMultiplyAddsPerCall,
          .arithmetic = static_cast<double>(eager.elements) / kElementsPerCall,
          .rewriting = static_cast<double>(excess) / kElementsPerCall,
          .inputs = count_of(loop.inputs),
          .extents = std::ranges::count(graph.extents(), Level::Step, &Extent::level)};
}

double LaunchCosts::of_eager_step(const Launch& launch) const {
  return calls + launch.live_share * (products + arithmetic);
}

double LaunchCosts::of_fused_step(const Launch& launch) const {
  constexpr double kOfProducts = 0.6;    // since weights are packed once
  constexpr double kOfArithmetic = 0.3;  // which stays in registers
  const double share = launch.has_gradients ? 1 : launch.live_share;  // a tape has all rows
  return share * (kOfProducts * products + kOfArithmetic * arithmetic) + rewriting;
}

double LaunchCosts::of_starting(const Launch& launch) const {
  // Autograd triples the cost of PyTorch's calls, but only doubles that of a launch.
  const int64_t fixed = launch.has_gradients ? 48 : 88;
  constexpr int64_t kPerInput = 6;    // each has to be found, checked and passed on
  constexpr int64_t kPerExtent = 48;  // whose inputs are built and padded for each launch
  // A ring is turned, padded, begun and handed back. PyTorch's backward copies it at every step.
  const double copies = launch.has_gradients ? 0 : 4;
  const double histories =
      copies * launch.copied_elements / kElementsPerCall + launch.gathered_tensors;
  return static_cast<double>(std::max(fixed, kPerInput * inputs) + kPerExtent * extents) +
         histories;
}

}  // namespace loopfuse
