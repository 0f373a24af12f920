#pragma once

#include "emit/writer.h"
#include "schedule/schedule.h"

namespace loopfuse {

/// Pastes routines.h, if the schedule needs it.
void paste_routines(Writer& out, const Schedule& schedule, Dialect dialect);

/// Writes the body of a task that calls a routine on each matrix of its steps and rows.
void emit_routine(Writer& out, const Schedule& schedule, const RoutineCall& call, Dialect dialect);

}  // namespace loopfuse
