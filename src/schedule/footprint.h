#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// What one row of one step costs. It decides how a run is divided.
struct Footprint {
  int64_t operations = 0;         // roughly, in multiply-adds
  int64_t row_bytes = 0;          // working memory that each step reuses
  int64_t chunk_bytes = 0;        // working memory that each step of a chunk adds
  int64_t port_bytes = 0;         // inputs and outputs, which may need working memory too
  int64_t step_weight_bytes = 0;  // weights that the recurrence itself reads
  int64_t stacked_rows = 0;       // the fewest rows that a step adds to a stacked product, if any
  bool has_products = false;
  bool skips_products = false;  // for rows that have ended, or at steps that do not need them
};

Footprint footprint_of(const Schedule& schedule, const Resizer& resize = {});

}  // namespace loopfuse
