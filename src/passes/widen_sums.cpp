#include "passes/widen_sums.h"

#include <algorithm>

namespace loopfuse {
namespace {

// Equal terms round worst: this many leave an error of a few parts in a million.
constexpr int64_t kMostTermsPerLane = 512;

int64_t terms_per_lane(const Node& sum, const Node& operand) {
  int axis = operand.rank() - 1;
  while (operand.shape[axis] == 1) {
    --axis;
  }
  const int64_t lanes = sum.shape[axis] == 1 ? std::min(operand.shape[axis], kVectorElements) : 1;
  return operand.elements() / sum.elements() / lanes;
}

}  // namespace

Loop widen_sums(const Loop& loop) {
  return rewrite(loop, [](Graph& graph, Node& node, Id) {
    if (node.op != Op::Sum || node.dtype != DType::Float32 ||
        terms_per_lane(node, graph[node.operands[0]]) <= kMostTermsPerLane) {
      return Value();
    }
    node.operands = {cast({graph, node.operands[0]}, DType::Float64).id()};
    node.dtype = DType::Float64;
    return cast(build(graph, node), DType::Float32);
  });
}

}  // namespace loopfuse
