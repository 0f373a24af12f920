#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// For a CPU, finds the flags without which nothing uses a task's results: the side of a branch
/// that a step does not take, or the rows of a batch that have ended. The task is skipped then,
/// and its arrays keep whatever they held.
void find_skipped_tasks(Schedule& schedule);

}  // namespace loopfuse
