#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace loopfuse {

struct CutProblem {
  explicit CutProblem(int vertices) : cost(vertices) {}

  std::vector<int64_t> cost;  // of cutting each vertex
  std::vector<std::pair<int, int>> edges;
  std::vector<int> sources;
  std::vector<int> sinks;
};

/// The cheapest set of vertices that meets every path from a source to a sink. Among equally
/// cheap sets it takes the one nearest the sinks, which leaves the least to recompute.
std::vector<int> min_cut(const CutProblem& problem);

}  // namespace loopfuse
