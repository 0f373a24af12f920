#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// How many rows could share vectors of that many bytes: one if `across_rows` does not apply.
int64_t possible_lanes(const Loop& one_row, int64_t rows, int64_t vector_bytes);

/// Whether `across_rows` would make the loop faster.
bool gains_from_lanes(const Loop& one_row, int64_t rows, int64_t vector_bytes, bool is_trained);

}  // namespace loopfuse
