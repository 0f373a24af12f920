#pragma once

#include <string_view>
#include <vector>

namespace loopfuse::ode {

using Weights = std::vector<double>;

/// An explicit Runge-Kutta method. The first stage, at the start of the step, has no row.
struct Tableau {
  std::string_view name;
  int order = 1;
  Weights nodes = {};              // where each later stage lies in the step
  std::vector<Weights> rows = {};  // its weights for the stages before it
  Weights solution = {};
  Weights error = {};     // empty for a method with fixed steps
  Weights midpoint = {};  // the solution half-way through the step, for dense output

  /// An adaptive method takes its first stage from the last stage of the step before.
  [[nodiscard]] bool is_adaptive() const { return !error.empty(); }
  [[nodiscard]] int evaluations() const {
    return static_cast<int>(rows.size()) + (is_adaptive() ? 0 : 1);
  }
};

const std::vector<Tableau>& tableaus();

}  // namespace loopfuse::ode
