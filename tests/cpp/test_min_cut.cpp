#include "autodiff/min_cut.h"
#include "harness.h"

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

TEST(min_cut_finds_the_narrowest_vertex) { CHECK(min_cut(chain({5, 2, 7})) == std::vector{1}); }

TEST(min_cut_breaks_ties_towards_the_sinks) {
  CHECK(min_cut(chain({3, 3, 3, 4})) == std::vector{2});
}

TEST(min_cut_weighs_a_shared_vertex_against_its_branches) {
  CutProblem problem(3);
  problem.edges = {{0, 1}, {0, 2}};
  problem.sources = {0};
  problem.sinks = {1, 2};
  problem.cost = {5, 3, 3};
  CHECK(min_cut(problem) == std::vector{0});
  problem.cost = {7, 3, 3};
  CHECK(min_cut(problem) == std::vector{1, 2});
}

TEST(min_cut_is_empty_when_no_path_leads_to_a_sink) {
  CutProblem problem = chain({1, 1});
  problem.edges.clear();
  CHECK(min_cut(problem).empty());
}

}  // namespace
}  // namespace loopfuse::testing
