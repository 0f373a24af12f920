#pragma once

#include "schedule/schedule.h"

namespace loopfuse {

/// The smallest unit of scheduling: computing a node in registers, a store, or a whole task.
struct Job {
  Phase phase = Phase::Step;
  std::variant<Id, Store, ProductCall, RoutineCall, HostCall> work;
  std::vector<Id> values = {};  // operands that may come straight from registers
  std::vector<int> reads = {};  // slots that must be in memory
  std::vector<int> writes = {};

  [[nodiscard]] bool is_in_nest() const {
    return std::holds_alternative<Id>(work) || std::holds_alternative<Store>(work);
  }
};

/// Fills in the slots and accesses of `schedule`, and lists its jobs with producers first.
std::vector<Job> list_jobs(Schedule& schedule, Dialect dialect);

}  // namespace loopfuse
