#pragma once

#include <set>

#include "ir/loop.h"
#include "lower/recording.h"

namespace loopfuse {

struct LoweredStep {
  StepSplit split;
  Recording kernel_part;  // with the calls, inputs and outputs of the kernel
  std::set<int> hosted;   // among those calls
  Loop loop;
};

/// Lowers as much of a step as it can. Only the recurrence needs a kernel, so a call that cannot be
/// lowered goes ahead of it if it reads no carry, or behind it if no carry reads it. Failing
/// both, it becomes a host call. Throws Unsupported for one that can go nowhere.
LoweredStep split_and_lower(const Recording& recording);

}  // namespace loopfuse
