#include <doctest/doctest.h>

#include "autodiff/min_cut.h"

namespace loopfuse::testing {
namespace {

CutProblem chain(const std::vector<int64_t>& costs) {
  const int length = static_cast<int>(costs.size());
  CutProblem problem(length);
  problem.cost = costs;
  for (int vertex = 1; vertex < length; ++vertex) {
    problem.edges.emplace_back(vertex - 1, vertex);
  }
  problem.sources = {0};
  problem.sinks = {length - 1};
  return problem;
}

TEST_CASE("min cut finds the narrowest vertex") {
  CHECK(min_cut(chain({5, 2, 7})) == std::vector{1});
}

TEST_CASE("min cut breaks ties towards the sinks") {
  CHECK(min_cut(chain({3, 3, 3, 4})) == std::vector{2});
}

TEST_CASE("min cut weighs a shared vertex against its branches") {
  CutProblem problem(3);
  problem.edges = {{0, 1}, {0, 2}};
  problem.sources = {0};
  problem.sinks = {1, 2};
  problem.cost = {5, 3, 3};
  CHECK(min_cut(problem) == std::vector{0});
  problem.cost = {7, 3, 3};
  CHECK(min_cut(problem) == std::vector{1, 2});
}

TEST_CASE("min cut is empty when no path leads to a sink") {
  CutProblem problem = chain({1, 1});
  problem.edges.clear();
  CHECK(min_cut(problem).empty());
}

}  // namespace
}  // namespace loopfuse::testing
