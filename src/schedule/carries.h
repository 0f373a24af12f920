#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// For a CPU, leaves a carry one entry in the place of one for each step of a chunk, so that it
/// stays in the nearest cache. A step either overwrites it in place, or leaves the next value in
/// another array, with which the carry then trades memory. That also spares copies: of a `cat`
/// into the state, or of one state into another.
void keep_carries_once(Schedule& schedule);

}  // namespace loopfuse
