#pragma once

#include "schedule/device_schedule.h"

namespace loopfuse {

// The kernels that run a whole recurrence. Every other kernel has the name of its task.
inline constexpr const char* kPerElementKernel = "steps_per_element";
inline constexpr const char* kResidentKernel = "steps_in_block";
inline constexpr const char* kCooperativeKernel = "steps_in_grid";

/// A whole CUDA translation unit.
std::string emit_device(const Schedule& schedule, const DeviceSchedule& device);

}  // namespace loopfuse
