#pragma once

#include <map>

#include "ir/demand.h"
#include "schedule/jobs.h"

namespace loopfuse {

/// The jobs so far, and the slots and accesses of `schedule` that they use.
class JobList {
 public:
  JobList(Schedule& schedule, Dialect dialect);

  [[nodiscard]] Phase phase_of(Id id) const { return phases_[id]; }

  /// Adds a slot for values like the node's.
  int add_slot(Storage storage, const Node& node, int link = -1);
  [[nodiscard]] Access whole(int slot, Id shaped_like) const;

  /// Has `give_home` choose that slot, unless it has been given one before.
  void prefer_home(Id id, int slot) { homes_.try_emplace(id, slot); }
  const Access& give_home(Id id);

  /// Constants live in registers, until something other than arithmetic needs their address.
  const Access& in_memory(Id id);

  void add_store(Phase phase, Store store);

  /// Has the job of that node run after the conditions which may spare it; see skipping.h.
  void wait_for_conditions(Job& job, Id id) const;

  std::vector<Job> jobs;

 private:
  Schedule& schedule_;
  Graph& graph_;
  std::vector<Phase> phases_;
  std::vector<Premise> sides_;
  std::map<Id, int> homes_;
};

}  // namespace loopfuse
