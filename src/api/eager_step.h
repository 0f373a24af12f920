#pragma once

#include <vector>

#include "lower/recording.h"
#include "schedule/payoff.h"

namespace loopfuse {

/// The work that PyTorch does for the calls at these positions, for the cost model.
EagerStep eager_step(const Recording& recording, const std::vector<int>& calls);

}  // namespace loopfuse
