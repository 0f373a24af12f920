#pragma once

#include "emit/writer.h"
#include "schedule/nest_walk.h"

namespace loopfuse {

/// Writes the inside of a nest's innermost loop: its loads, its arithmetic and its stores. Store
/// number `i`, if the walk holds it in a register, goes to the variable `running<i>`.
void emit_statements(Writer& out, const NestWalk& walk);

}  // namespace loopfuse
