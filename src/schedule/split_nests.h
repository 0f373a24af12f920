#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// Cuts each nest into pieces whose stores all collide along the same loops. One way to deal out
/// GPU threads then suits a whole piece, and a reduction holds up no other work.
void split_nests(Schedule& schedule);

}  // namespace loopfuse
