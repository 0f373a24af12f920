#pragma once

#include "schedule/residence.h"

namespace loopfuse {

/// Roughly the cycles that one step takes, for choosing among the ways to run a recurrence.
struct StepCost {
  /// The cycles for each of so many things, which may be a count that only a run knows.
  struct Work {
    double each;
    int64_t count;
  };

  double fixed = 0;
  std::vector<Work> per_round = {};
  int64_t rows_per_round = 1;

  [[nodiscard]] double cycles(int64_t rows, const Resizer& resize = {}) const;
};

/// With a launch for each task.
StepCost cost_of_launches(const Schedule& schedule, const DeviceTasks& step, DeviceLimits limits);

StepCost cost_of(const Residence& residence, const Schedule& schedule, const DeviceTasks& step,
                 DeviceLimits limits);

}  // namespace loopfuse
