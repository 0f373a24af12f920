#include "schedule/device_schedule.h"

#include <algorithm>

#include "ir/text.h"
#include "schedule/held_weights.h"
#include "schedule/nest_walk.h"

namespace loopfuse {
namespace {

using Kind = DeviceTask::Kind;

/// A kernel serves every batch size. Where the choice must be made first, it is made for this one.
constexpr int64_t kUsualRows = 32;
constexpr int64_t kManyRows = 1 << 12;

/// Whether the matrices of all rows and steps make one.
bool stacks_rows(const lf::Product& p) {
  return p.mode == lf::ProductMode::Packed || p.mode == lf::ProductMode::Sum;
}

/// cuBLAS wastes most of its tiles on small matrices.
bool gains_from_cublas(const lf::Product& p) {
  constexpr int64_t kShortestSide = 32;
  if (stacks_rows(p)) {
    return true;
  }
  // Steps that add into one result take a call each, unless each is a single term.
  constexpr int64_t kWorthOneCall = 1 << 18;
  const bool calls_each_step = p.mode == lf::ProductMode::Add && p.k > 1;
  return p.mode != lf::ProductMode::Pack && std::min(p.m, p.n) >= kShortestSide &&
         (!calls_each_step || p.batch * p.m * p.n * p.k >= kWorthOneCall);
}

/// Whether the matrices of a product lie alike at every step.
bool has_fixed_places(const Schedule& schedule, const DeviceTask& task, Phase phase) {
  const auto& offsets = std::get<ProductCall>(schedule.in(phase)[task.index]).sized_offsets;
  return task.sized != Level::Step && offsets[0].empty() && offsets[1].empty();
}

bool may_fault(const Loop& loop) {
  const NodeSet live = live_nodes(loop);
  for (Id id = 0; id < count_of(live); ++id) {
    const Node& node = loop.graph[id];
    const bool checks_pivots = node.op == Op::Cholesky || (node.op == Op::Lu && node.attributes[0]);
    const bool checks_divisor = divides_integers(node) && !has_safe_divisor(loop.graph, node);
    if (live[id] && (node.op == Op::CheckIndex || checks_divisor || checks_pivots)) {
      return true;
    }
  }
  return false;
}

bool is_per_element(const Schedule& schedule, const DeviceTasks& step) {
  if (step.size() != 1 || step[0].kind != Kind::Nest || !step[0].map.spreads_rows ||
      step[0].sized == Level::Step) {
    return false;
  }
  const Nest& nest = std::get<Nest>(schedule.in(Phase::Step)[step[0].index]);
  return keeps_to_itself(schedule, nest, NestWalk(schedule, nest).loops());
}

void choose_recurrence(DeviceSchedule& device, const Schedule& schedule, DeviceLimits limits) {
  const DeviceTasks& step = device.in(Phase::Step);
  device.is_per_element = is_per_element(schedule, step);
  if (device.is_per_element) {
    return;
  }
  device.launched_cost = cost_of_launches(schedule, step, limits);
  for (const auto reside : {reside_in_block, reside_in_crew}) {
    std::optional<Residence> residence = reside(schedule, step, limits);
    if (!residence) {
      continue;
    }
    const StepCost cost = cost_of(*residence, schedule, step, limits);
    const bool is_ever_best = cost.cycles(1) < device.launched_cost.cycles(1);
    if (is_ever_best &&
        (!device.residence || cost.cycles(kUsualRows) < device.resident_cost.cycles(kUsualRows))) {
      device.residence = std::move(residence);
      device.resident_cost = cost;
    }
  }
  // A crew needs a cooperative launch, which not every driver offers.
  device.has_step_kernels =
      !device.residence || device.residence->blocks > 1 || !schedule.loop.graph.extents().empty() ||
      device.launched_cost.cycles(kManyRows) < device.resident_cost.cycles(kManyRows);
}

/// The threads that one row and step of a task may count on.
int64_t available_threads(const DeviceSchedule& device, const ThreadMap& map, Phase phase) {
  constexpr int64_t kWholeGpu = 1 << 16;
  if (phase == Phase::Step && device.residence) {
    return device.residence->blocks * device.residence->threads;
  }
  const bool has_rows = map.spreads_rows && phase != Phase::Setup && phase != Phase::Finish;
  const bool has_steps = map.spreads_steps && takes_many_steps(phase);
  return has_steps ? kWarpThreads : kWholeGpu / (has_rows ? kUsualRows : 1);
}

void note_stacked_ports(DeviceSchedule& device, const Schedule& schedule, const lf::Product& p) {
  for (const int index : {p.a.array, p.b.array, p.c.array}) {
    const Slot& slot = schedule.slots[index];
    if (is_port(slot) && is_per_step(schedule.loop, slot)) {
      device.stacked_ports.insert(index);
    }
  }
}

std::string describe_recurrence(const DeviceSchedule& device) {
  if (device.is_per_element) {
    return "a thread takes an element through the steps\n";
  }
  const std::optional<Residence>& residence = device.residence;
  if (!residence) {
    return "each task of each step is launched\n";
  }
  const std::string how =
      residence->blocks == 1
          ? text("a block of {} threads takes a row through the steps\n", residence->threads)
          : text(
                "a crew of {} blocks of {} threads takes rows through the steps, with {} "
                "barriers\n",
                residence->blocks, residence->threads,
                std::ranges::count(residence->waits, Wait::Crew));
  return how +
         (device.has_step_kernels ? "or, if a run's sizes suit it, each task is launched\n" : "");
}

std::string describe_task(const DeviceSchedule& device, const DeviceTask& task, bool is_step) {
  if (task.kind == Kind::Host) {
    return "a host call";
  }
  const bool resides = is_step && device.residence;
  if (task.by_cublas && !resides) {
    return "cuBLAS";
  }
  const std::string how =
      resides && has_holdable_weight(task)
          ? "the weight stays on chip"
          : text("{} threads of {} terms{}", task.map.threads(1, 1),
                 ceil_div(task.map.terms, task.map.lanes), task.sized ? ", at sample sizes" : "");
  return how + (task.by_cublas && device.has_step_kernels ? "; cuBLAS if launched" : "");
}

}  // namespace

DeviceSchedule schedule_for_device(const Schedule& schedule, DeviceLimits limits,
                                   bool (&suits_cublas)(const lf::Product&)) {
  DeviceSchedule device{.may_fault = may_fault(schedule.loop)};
  for (int number = 0; number < count_of(schedule.tasks); ++number) {
    const auto phase = static_cast<Phase>(number);
    device.tasks[number] = list_device_tasks(schedule, phase);
    for (DeviceTask& task : device.tasks[number]) {
      const lf::Product& p = task.product;
      task.by_cublas = task.kind == Kind::Product && has_fixed_places(schedule, task, phase) &&
                       gains_from_cublas(p) && suits_cublas(p);
      if (task.by_cublas && takes_many_steps(phase) && stacks_rows(p)) {
        note_stacked_ports(device, schedule, p);
      }
    }
  }
  choose_recurrence(device, schedule, limits);
  for (int number = 0; number < count_of(schedule.tasks); ++number) {
    for (DeviceTask& task : device.tasks[number]) {
      task.map.share_terms(available_threads(device, task.map, static_cast<Phase>(number)));
    }
  }

  for (int index = 0; index < count_of(schedule.slots); ++index) {
    const Slot& slot = schedule.slots[index];
    if (slot.used) {
      device.slots.push_back(index);
    }
    if (slot.used && has_copy_per_row(slot)) {
      ThreadMap map{
          .spreads_steps = false, .spreads_rows = false, .items = slot.elements, .folds = true};
      map.share_terms(available_threads(device, map, Phase::Finish));
      device.row_sums.push_back({Kind::RowSum, text("total_{}", slot.link), index, map});
    }
  }
  return device;
}

std::string print(const DeviceSchedule& device) {
  std::string listing = describe_recurrence(device);
  for (const DeviceTasks& tasks : device.tasks) {
    for (const DeviceTask& task : tasks) {
      const bool is_step = &tasks == &device.in(Phase::Step);
      listing += text("{}: {}\n", task.name, describe_task(device, task, is_step));
    }
  }
  return listing;
}

}  // namespace loopfuse
