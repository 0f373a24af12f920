#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

inline constexpr int64_t kWarpThreads = 32;

/// How the loops of a task are dealt out among GPU threads. A loop is spread if no two of its
/// iterations write one element. Each thread runs the other loops in order.
struct ThreadMap {
  std::vector<bool> spreads = {};  // for each loop over the domain
  bool spreads_steps = true;
  bool spreads_rows = true;
  int64_t items = 1;  // iterations of the spread loops over the domain
  int64_t lanes = 1;  // threads that share an item, and reduce its innermost loop together
  bool keeps_to_itself = false;  // no thread reads what another wrote, even a step earlier

  [[nodiscard]] int64_t threads(int64_t steps, int64_t rows) const {
    return (spreads_steps ? steps : 1) * (spreads_rows ? rows : 1) * items * lanes;
  }
};

/// A nest after its axes were merged into loops. Accesses have one stride per loop.
struct NestLoops {
  Ints extents;
  std::vector<Access> targets;  // of each store
  std::vector<Access> touched;  // all that is read or written
};

ThreadMap map_threads(const Schedule& schedule, const Nest& nest, const NestLoops& loops);

/// On a GPU each row adds its terms into a copy of its own, so that rows need not take turns.
/// Products and scatters, whose totals are as large as a weight, add straight into the total.
inline bool has_copy_per_row(const Slot& slot) {
  return slot.storage == Storage::Partial && slot.by_terms;
}

}  // namespace loopfuse
