#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace loopfuse::ode {

using Weights = std::vector<double>;

/// What a Rosenbrock method has beside a tableau, in the form that needs no product with the
/// Jacobian: Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.7.
/// Its stages are changes of the state, and not slopes.
struct Rosenbrock {
  double gamma = 0;                // each stage solves with 1 - gamma * step * Jacobian
  std::vector<Weights> couplings;  // of each later stage's right-hand side to the earlier stages
  Weights time_weights;            // of the derivative by time, in each stage
  std::vector<Weights> bulges;     // of the dense output; see rosenbrock.cpp
};

/// A Runge-Kutta method. The first stage, at the start of the step, has no row.
struct Tableau {
  std::string_view name;
  int order = 1;
  Weights nodes = {};              // where each later stage lies in the step
  std::vector<Weights> rows = {};  // its weights for the stages before it
  Weights solution = {};
  Weights error = {};     // empty for a method with fixed steps
  Weights midpoint = {};  // the solution half-way through the step, for dense output
  std::optional<Rosenbrock> rosenbrock = {};

  [[nodiscard]] bool is_adaptive() const { return !error.empty(); }
  [[nodiscard]] bool is_explicit() const { return !rosenbrock; }
  /// Whether it takes its first stage from the last stage of the step before.
  [[nodiscard]] bool carries_slopes() const { return is_adaptive() && is_explicit(); }
  [[nodiscard]] int evaluations() const {
    const int for_the_cubic = rosenbrock ? 1 : 0;
    return static_cast<int>(rows.size()) + (carries_slopes() ? 0 : 1) + for_the_cubic;
  }
};

const std::vector<Tableau>& tableaus();

}  // namespace loopfuse::ode
