#pragma once

#include <cstdint>

namespace loopfuse {

/// What only a front end knows of a launch.
struct Launch {
  bool has_gradients = false;
  double live_share = 1;        // of the rows, on average, if the batch shrinks
  double copied_elements = 0;   // to start its histories
  double gathered_tensors = 0;  // likewise, from lists
};

/// Estimates of time, in PyTorch's calls on small tensors. They are fitted to a CPU.
struct LaunchCosts {
  [[nodiscard]] double of_eager_step(const Launch& launch) const;
  [[nodiscard]] double of_fused_step(const Launch& launch) const;
  /// From Python. One from libtorch costs its recording, which is over by then.
  [[nodiscard]] double of_starting(const Launch& launch) const;

  // Of one step.
  double calls = 0;
  double products = 0;
  double arithmetic = 0;
  double rewriting = 0;  // a kernel makes a whole new array, where PyTorch edits a part in place

  int64_t inputs = 0;
  int64_t extents = 0;  // that change with the step
};

}  // namespace loopfuse
