#pragma once

#include "ir/loop.h"
#include "schedule/launch_costs.h"

namespace loopfuse {

/// What the user's loop does in one step.
struct EagerStep {
  int64_t calls = 0;
  int64_t elements = 0;  // that those write
};

LaunchCosts costs_of(const Loop& loop, const EagerStep& eager);

/// A host call takes longer than the same call in the user's loop, by about four small ones, with
/// gradients or without. `computing_calls` are the step's others, less its views.
inline bool makes_up_for_host_calls(int64_t computing_calls, int64_t host_calls) {
  constexpr int64_t kCallsPerHostCall = 4;
  return host_calls == 0 || computing_calls > kCallsPerHostCall * host_calls;
}

}  // namespace loopfuse
