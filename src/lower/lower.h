#pragma once

#include <set>

#include "ir/loop.h"
#include "lower/recording.h"

namespace loopfuse {

/// Turns recorded ATen calls into primitives, and in-place edits into new values.
///
/// The loop's inputs are the recording's, in order: sequences at level Step, the rest Shared. Its
/// outputs are the final value of each carry (level Row), then the recording's (level Step).
/// Throws Unsupported, naming the call, if one that a result depends on cannot be lowered.
/// The `hosted` calls, by position, are left to the front end.
///
/// A complex tensor becomes a real one, with an axis for its two parts in front.
Loop lower(const Recording& recording, const std::set<int>& hosted = {});

}  // namespace loopfuse
