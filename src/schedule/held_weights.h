#pragma once

#include "schedule/residence.h"

namespace loopfuse {

/// Whether it is a row times a weight, which threads can keep from step to step.
bool has_holdable_weight(const DeviceTask& task);

/// Deals the step's weights out among the threads of `residence`, and gives them what is left of
/// its registers and of `most_shared_bytes`.
void hold_weights(Residence& residence, const Schedule& schedule, const DeviceTasks& step,
                  int64_t most_shared_bytes);

}  // namespace loopfuse
