#pragma once

#include "emit/writer.h"
#include "schedule/device_schedule.h"

namespace loopfuse {

/// Writes the type `Resident`: the frame as the step's tasks see it, with some arrays on chip.
/// It has the bytes of a `Frame`, so that it can be the kernel's parameter and needs no copy.
void emit_resident_frame(Writer& out, const Schedule& schedule, const DeviceSchedule& device);

/// Writes the body of the kernel in which crews take rows through the steps.
void emit_resident_steps(Writer& out, const Schedule& schedule, const DeviceSchedule& device);

}  // namespace loopfuse
