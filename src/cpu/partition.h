#pragma once

#include "runtime/backend.h"

namespace loopfuse::cpu {

/// Divides a run among threads, and into blocks and chunks that stay in their caches.
Partition divide_run(const Footprint& footprint, int64_t steps, int64_t rows, int64_t threads);

}  // namespace loopfuse::cpu
