#include "passes/spread_terms.h"

namespace loopfuse {
namespace {

/// Adds the parts of `term` to `terms`, but returns the sum of those that gain nothing there.
Value take_apart(Value term, std::vector<Id>& terms) {
  if (term.op() == Op::Matmul || term.op() == Op::Sum || term.op() == Op::Scatter) {
    terms.push_back(term.id());
    return {};
  }
  if (term.op() != Op::Add) {
    return term;
  }
  const Value first = take_apart(term.operand(0), terms);
  const Value second = take_apart(term.operand(1), terms);
  if (!first || !second) {
    return first ? first : second;
  }
  return first + second;
}

}  // namespace

Loop spread_terms(const Loop& loop) {
  return remove_dead_nodes(rewrite(loop, [](Graph& graph, Node& node, Id) {
    if (node.op == Op::Total) {
      std::vector<Id> terms;
      for (const Id term : node.operands) {
        if (const Value rest = take_apart({graph, term}, terms)) {
          terms.push_back(rest.id());
        }
      }
      node.operands = std::move(terms);
    }
    return Value();
  }));
}

}  // namespace loopfuse
