#pragma once

#include "autodiff/activity.h"

namespace loopfuse {

struct MappedLoop {
  Loop loop;
  PortSet outputs;  // that differ between members
};

/// `vmap`: gives the chosen inputs, and all that depends on them, a first axis of `members`. The
/// rest is computed once for all. Run before `split_rows`, which often takes that axis for rows.
MappedLoop map_members(const Loop& loop, const PortSet& inputs, int64_t members);

}  // namespace loopfuse
