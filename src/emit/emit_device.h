#pragma once

#include "schedule/device_schedule.h"

namespace loopfuse {

// The kernels that run a whole recurrence. Every other kernel has the name of its task.
inline constexpr const char* kPerElementKernel = "steps_per_element";
inline const char* kernel_name(const Residence& residence) {
  return residence.blocks == 1 ? "steps_in_block" : "steps_in_crew";
}

/// A whole CUDA translation unit.
std::string emit_device(const Schedule& schedule, const DeviceSchedule& device);

}  // namespace loopfuse
