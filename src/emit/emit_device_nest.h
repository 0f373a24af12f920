#pragma once

#include "emit/writer.h"
#include "schedule/device_task.h"

// Each writes the body of a device function, in which a `team` runs a nest over a `part` of a
// `frame`.
namespace loopfuse {

/// The caller clears the targets that need it.
void emit_device_nest(Writer& out, const Schedule& schedule, Phase phase, const DeviceTask& task);

/// For a step that is one nest and keeps to itself. A thread has its carries in registers.
void emit_steps_per_element(Writer& out, const Schedule& schedule, const DeviceTask& task);

}  // namespace loopfuse
