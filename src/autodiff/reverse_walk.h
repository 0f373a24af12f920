#pragma once

#include "autodiff/backward.h"

namespace loopfuse {

/// Appends the backward step to a copy of the forward graph, so that ids keep their meaning. It
/// still reads any forward value; `tape` has those that it will be given, if they are known yet.
Backward walk_in_reverse(const Loop& forward, const PortSet& wanted, const Given& given,
                         Depth depth, std::vector<Id> tape = {});

}  // namespace loopfuse
