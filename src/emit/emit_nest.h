#pragma once

#include "emit/writer.h"
#include "schedule/nest_walk.h"

namespace loopfuse {

/// Writes the function `name`, which runs a nest over some steps of every row of a frame.
void emit_cpu_nest(Writer& out, const NestWalk& walk, const std::string& name);

/// Writes the body of a device function, in which a `team` runs a nest over a `part` of a `frame`.
/// The caller clears the targets that need it.
void emit_device_nest(Writer& out, const NestWalk& walk, const ThreadMap& map);

}  // namespace loopfuse
