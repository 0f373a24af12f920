#pragma once

#include "events/model.h"

namespace loopfuse::events {

/// Makes the rates and conditions smooth between events.
///
/// A comparison or rounding of a moving state makes them jump or turn a corner. A solver that steps
/// over a jump loses the gradient of its time, and at a corner it loses digits. So each such value
/// is kept in a state, a branch, and a switch at each of its borders makes an event of the change.
Model freeze_branches(Model model);

}  // namespace loopfuse::events
