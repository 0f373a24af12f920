#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// The smallest unit of scheduling: computing a node in registers, a store, or a product.
struct Job {
  Phase phase = Phase::Step;
  std::variant<Id, Store, ProductCall> work;
  std::vector<Id> values = {};  // operands that may come straight from registers
  std::vector<int> reads = {};  // slots that must be in memory
  int writes = -1;
};

/// Fills in the slots and accesses of `schedule`, and lists its jobs with producers first.
std::vector<Job> list_jobs(Schedule& schedule, Dialect dialect);

}  // namespace loopfuse
