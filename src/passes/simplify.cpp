#include "passes/simplify.h"

namespace loopfuse {
namespace {

/// The slice as a slice of one part, if it lies within one.
Value slice_of_part(Value joined, const Node& node) {
  const int axis = node.axis();
  if (joined.op() != Op::Concat || joined.node().axis() != axis || node.attributes[2] != 1) {
    return {};
  }
  int64_t start = node.attributes[1];
  for (const Id id : joined.node().operands) {
    const Value part(joined.graph(), id);
    if (start >= 0 && start + node.shape[axis] <= part.size(axis)) {
      return slice(part, axis, start, node.shape[axis]);
    }
    start -= part.size(axis);
  }
  return {};
}

}  // namespace

Loop simplify(const Loop& loop) {
  return remove_dead_nodes(rewrite(loop, [](Graph& graph, Node& node, Id) {
    if (node.op == Op::Detach || node.op == Op::TangentOf || node.op == Op::Custom) {
      return Value(graph, node.operands[0]);
    }
    if (node.op == Op::Where && node.operands[1] == node.operands[2]) {
      return Value(graph, node.operands[1]);  // only their gradients differed
    }
    if (node.op == Op::LuSolve) {
      node.operands[0] = full_like({graph, node.operands[0]}, 0).id();  // only autodiff reads it
    }
    return node.op == Op::Slice ? slice_of_part({graph, node.operands[0]}, node) : Value();
  }));
}

}  // namespace loopfuse
