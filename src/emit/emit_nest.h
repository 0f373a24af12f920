#pragma once

#include "emit/writer.h"
#include "schedule/nest_walk.h"

namespace loopfuse {

/// Writes the function `name`, which runs a nest over some steps of every row of a frame.
void emit_cpu_nest(Writer& out, const NestWalk& walk, Phase phase, const std::string& name);

}  // namespace loopfuse
