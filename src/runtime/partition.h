#pragma once

#include "runtime/kernel.h"

namespace loopfuse {

/// How a run is divided. Each worker takes blocks of rows through the whole sequence, a chunk of
/// steps at a time, and never waits for another. With too few rows for that, a single worker
/// leads a team of threads that share each large task.
struct Partition {
  int64_t rows = 1;
  int64_t workers = 1;
  int64_t team = 1;
  int64_t block_rows = 1;
  int64_t chunk_steps = 1;

  /// Calls `body(first_row, rows)` for each block of one worker.
  template <class Body>
  void for_each_block(int64_t worker, Body body) const {
    const int64_t end = rows * (worker + 1) / workers;
    for (int64_t first = rows * worker / workers; first < end; first += block_rows) {
      body(first, std::min(block_rows, end - first));
    }
  }
};

Partition partition(const Footprint& footprint, int64_t steps, int64_t rows, int64_t threads);

}  // namespace loopfuse
