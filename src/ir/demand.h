#pragma once

#include <optional>
#include <set>

#include "ir/loop.h"

namespace loopfuse {

/// Boolean nodes of one element, each with the value that it must have. With none, it always holds.
using Premise = std::set<std::pair<Id, bool>>;

/// What holds whenever a Where or a Branch takes its operand in that position.
Premise premise_of_operand(const Graph& graph, const Node& node, int position);

/// What holds whenever the node has an element other than zero, as far as a Where shows that.
Premise premise_of_nonzero(const Graph& graph, Id id);

/// For each node, the sides of Branches to which all its uses belong.
std::vector<Premise> sides_of(const Loop& loop);

/// When a value is needed: at most where all that its uses have in common holds.
class Demand {
 public:
  void add_use(const Premise& premise);
  [[nodiscard]] Premise premise() const { return premise_.value_or(Premise()); }

 private:
  std::optional<Premise> premise_;
};

}  // namespace loopfuse
