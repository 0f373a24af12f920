#include "schedule/device_cost.h"

#include <algorithm>

#include "schedule/held_weights.h"

namespace loopfuse {
namespace {

using Kind = DeviceTask::Kind;

// Cycles.
constexpr double kLaunch = 6000;
constexpr double kCublasCall = 12000;
constexpr double kCrewBarrier = 2000;
constexpr double kGlobalWait = 600;  // for a read of what another task wrote
constexpr double kSharedWait = 100;
constexpr double kHeldRow = 150;  // adding up a row's sums across lanes
constexpr double kSerialTerm = 8;

// What one processor does in a cycle: multiply-adds, by where the weight is, and bytes.
constexpr double kFromRegisters = 90;
constexpr double kFromShared = 32;
constexpr double kFromGlobal = 12;
constexpr double kByCublas = 80;
constexpr double kOperations = 200;  // as `operations_of` counts them
constexpr double kGlobalBytes = 12;
/// A kernel of one task has four times the threads on a processor, to cover each other's waits.
constexpr double kGainOfOwnKernel = 2;
constexpr int64_t kOperationsPerTerm = 10;  // of a routine

double multiplies_of(const lf::Product& p) {
  return static_cast<double>(p.batch * p.m * p.n * p.k);
}

/// The cycles of one processor for one row, if nothing has to be waited for.
double work_of(const Schedule& schedule, const DeviceTask& task,
               const std::map<int, OnChip>& on_chip) {
  if (task.kind == Kind::Host) {
    return 0;
  }
  if (task.kind == Kind::Product) {
    return multiplies_of(task.product) / kFromGlobal;
  }
  double bytes = 0;
  for (const Touch& touch : touches_of(schedule, task)) {
    const Slot& slot = schedule.slots[touch.slot];
    const int64_t elements = task.kind == Kind::Routine
                                 ? slot.elements
                                 : std::min(slot.elements, task.map.items * task.map.terms);
    bytes += on_chip.contains(touch.slot) ? 0 : static_cast<double>(elements * size_of(slot.dtype));
  }
  const auto* nest = std::get_if<Nest>(&schedule.in(Phase::Step)[task.index]);
  const int64_t operations =
      nest != nullptr ? operations_of(*nest) : kOperationsPerTerm * task.map.items * task.map.terms;
  return static_cast<double>(operations) / kOperations + bytes / kGlobalBytes;
}

/// The cycles of the terms that one thread takes in turn, however many processors there are.
double serial_cycles(const DeviceTask& task) {
  const int64_t lanes = task.map.folds ? kWarpThreads : 1;
  return task.sized ? 0 : kSerialTerm * static_cast<double>(ceil_div(task.map.terms, lanes));
}

double cycles_of(const lf::Holding& h) {
  const int streamed = h.terms * h.columns - h.in_registers - h.in_shared;
  return kHeldRow + h.threads * (h.in_registers / kFromRegisters + h.in_shared / kFromShared +
                                 streamed / kFromGlobal);
}

void add_work(StepCost& cost, const DeviceTask& task, double cycles) {
  const int64_t count = task.map.items * task.map.terms;
  cost.per_round.push_back({cycles / static_cast<double>(count), count});
}

}  // namespace

double StepCost::cycles(int64_t rows, const Resizer& resize) const {
  double round = 0;
  for (const Work& work : per_round) {
    round += work.each * static_cast<double>(resize(work.count));
  }
  return fixed + round * static_cast<double>(ceil_div(rows, rows_per_round));
}

StepCost cost_of_launches(const Schedule& schedule, const DeviceTasks& step, DeviceLimits limits) {
  StepCost cost;
  const auto processors = static_cast<double>(limits.processors);
  for (const DeviceTask& task : step) {
    const lf::Product& p = task.product;
    if (!task.by_cublas) {
      cost.fixed += kLaunch + serial_cycles(task);
      add_work(cost, task, work_of(schedule, task, {}) / kGainOfOwnKernel / processors);
      continue;
    }
    constexpr double kTileColumns = 64;  // a narrower product leaves some of them idle
    const double rate = kByCublas * std::min(1.0, static_cast<double>(p.n) / kTileColumns);
    const auto weight_bytes = static_cast<double>(p.batch * p.k * p.n * p.element_bytes);
    cost.fixed += kCublasCall + weight_bytes / kGlobalBytes / kGainOfOwnKernel / processors;
    add_work(cost, task, multiplies_of(p) / std::max(rate, kFromGlobal) / processors);
  }
  return cost;
}

StepCost cost_of(const Residence& residence, const Schedule& schedule, const DeviceTasks& step,
                 DeviceLimits limits) {
  StepCost cost{.rows_per_round = limits.processors / residence.blocks};
  const auto blocks = static_cast<double>(residence.blocks);
  for (int i = 0; i < count_of(step); ++i) {
    const DeviceTask& task = step[i];
    cost.fixed += residence.blocks == 1 ? kSharedWait : kGlobalWait;
    cost.fixed += residence.waits[i] == Wait::Crew ? kCrewBarrier : 0;
    cost.fixed += has_holdable_weight(task) ? 0 : serial_cycles(task);
    add_work(cost, task,
             has_holdable_weight(task) ? cycles_of(residence.held.at(task.product.b.array))
                                       : work_of(schedule, task, residence.on_chip) / blocks);
  }
  return cost;
}

}  // namespace loopfuse
