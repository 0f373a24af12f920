#pragma once

#include <set>

#include "schedule/device_cost.h"

namespace loopfuse {

inline constexpr int64_t kBlockThreads = 256;  // of a kernel that has one task

/// How a schedule runs on a GPU.
struct DeviceSchedule {
  std::vector<int> slots;  // whose arrays follow lf::Launch in a kernel's parameter
  PerPhase<DeviceTasks> tasks;
  DeviceTasks row_sums;
  /// The ports that cuBLAS takes for many steps at once, which it can only if they have no gaps.
  std::set<int> stacked_ports;
  bool may_fault = false;

  // The ways to run the recurrence. The sizes of a run decide between the last two.
  bool is_per_element = false;  // one launch, in which a thread takes an element through all steps
  std::optional<Residence> residence;
  bool has_step_kernels = false;  // a launch for each task of each step
  StepCost resident_cost;
  StepCost launched_cost;

  [[nodiscard]] const DeviceTasks& in(Phase phase) const {
    return tasks[static_cast<size_t>(phase)];
  }

  [[nodiscard]] bool resides(int64_t rows, const Resizer& resize) const {
    return residence && (!has_step_kernels ||
                         resident_cost.cycles(rows, resize) <= launched_cost.cycles(rows, resize));
  }
};

DeviceSchedule schedule_for_device(const Schedule& schedule, DeviceLimits limits,
                                   bool (&suits_cublas)(const lf::Product&));

/// How the recurrence runs, and the threads of each task.
std::string print(const DeviceSchedule& device);

}  // namespace loopfuse
