#pragma once

#include <map>
#include <optional>

#include "schedule/folding.h"

namespace loopfuse {

/// The values that are written straight into the one value that uses them, and so have no job and
/// no array of their own.
struct Absorption {
  NodeSet absorbed;
  std::map<Id, Spread> spreads;  // by their Unwindow
};

/// Without `folds`, it finds no spreads.
Absorption find_absorption(const Graph& graph, const NodeSet& live, const Users& users, bool folds);

/// The Scatter or Unprefix that an Update can do in place, and its strides in the history.
std::optional<std::pair<Id, Access>> placed_by(const Graph& graph, Id update);

}  // namespace loopfuse
