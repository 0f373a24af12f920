#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

inline constexpr int64_t kWarpThreads = 32;

/// How the loops of a task are dealt out among GPU threads. A loop is spread if no two of its
/// iterations write one element. An *item* is an iteration of the spread loops, and a *term* one of
/// the others.
struct ThreadMap {
  std::vector<bool> spreads = {};  // for each loop over the domain
  bool spreads_steps = true;
  bool spreads_rows = true;
  int64_t items = 1;  // for each step and row
  int64_t terms = 1;  // for each item and step
  /// Whether an item's terms all go to one element, so that registers can add them up in any order.
  bool folds = false;
  bool has_adjacent_terms = false;  // in memory
  int64_t lanes = 1;                // threads that share the terms of an item that folds
  int64_t owners = 1;               // threads that share the targets of an item that scatters

  [[nodiscard]] int64_t threads(int64_t steps, int64_t rows, const Resizer& resize = {}) const {
    return (spreads_steps ? steps : 1) * (spreads_rows ? rows : 1) * resize(items) * lanes * owners;
  }

  /// Chooses the lanes, given how many threads there are for one row and step.
  void share_terms(int64_t available);
};

/// A nest after its axes were merged into loops. Accesses have one stride per loop.
struct NestLoops {
  Ints extents;
  std::vector<Access> targets;  // of each store
  std::vector<Access> sources;  // all that is read
};

/// For a piece that `split_nests` has made, of a loop in which no windows overlap any more.
ThreadMap map_threads(const Schedule& schedule, const Nest& nest, const NestLoops& loops,
                      Phase phase);

/// Whether no thread reads what another wrote, even a step earlier.
bool keeps_to_itself(const Schedule& schedule, const Nest& nest, const NestLoops& loops);

/// On a GPU each row adds its terms into a copy of its own, so that rows need not take turns.
/// Products and scatters, whose totals are as large as a weight, add straight into the total.
inline bool has_copy_per_row(const Slot& slot) {
  return slot.storage == Storage::Partial && slot.by_terms;
}

}  // namespace loopfuse
