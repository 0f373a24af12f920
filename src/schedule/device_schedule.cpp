#include "schedule/device_schedule.h"

#include <algorithm>

#include "ir/text.h"
#include "schedule/nest_walk.h"

namespace loopfuse {
namespace {

using Kind = DeviceTask::Kind;

// Estimates, not measurements: past these, one block should be slower than a launch per task.
constexpr int64_t kMostResidentMultiplies = 1 << 17;
constexpr int64_t kMostResidentElements = 1 << 14;
constexpr int64_t kMostResidentThreads = 512;  // leaves each 128 of a block's 65,536 registers

ThreadMap map_nest(const Schedule& schedule, const Nest& nest) {
  return map_threads(schedule, nest, NestWalk(schedule, nest).loops());
}

ThreadMap map_product(const lf::Product& p) {
  return {.spreads_steps = p.mode != lf::ProductMode::Add && p.mode != lf::ProductMode::Sum,
          .spreads_rows = p.mode != lf::ProductMode::Sum,
          .items = p.batch * (p.mode == lf::ProductMode::Pack ? p.k : p.m) * p.n};
}

ThreadMap map_routine(const Schedule& schedule, RoutineCall call) {
  const Node& node = schedule.loop.graph[call.node];
  return {.items = node.shape[0] * columns_of(schedule.loop.graph, node, Dialect::Cuda)};
}

std::vector<lf::Product> step_products(const Schedule& schedule) {
  std::vector<lf::Product> products;
  for (const Task& task : schedule.in(Phase::Step)) {
    if (const auto* call = std::get_if<ProductCall>(&task)) {
      products.push_back(call->product);
    }
  }
  return products;
}

/// Whether a row's step is small, and writes nothing that rows share.
bool fits_one_block(const Schedule& schedule) {
  int64_t multiplies = 0;
  for (const Task& task : schedule.in(Phase::Step)) {
    bool fits = false;
    if (const auto* nest = std::get_if<Nest>(&task)) {
      fits = element_count(nest->domain) <= kMostResidentElements &&
             map_nest(schedule, *nest).spreads_rows;
    } else if (const auto* call = std::get_if<ProductCall>(&task)) {
      const lf::Product& p = call->product;
      multiplies += p.batch * p.m * p.n * p.k;
      fits = multiplies <= kMostResidentMultiplies && map_product(p).spreads_rows;
    } else if (const auto* routine = std::get_if<RoutineCall>(&task)) {
      fits = map_routine(schedule, *routine).items <= kMostResidentThreads;
    }
    if (!fits) {
      return false;
    }
  }
  return true;
}

/// Weights that do not fit stay in global memory.
void keep_weights(DeviceSchedule& device, const Schedule& schedule, DeviceLimits limits) {
  for (const lf::Product& p : step_products(schedule)) {
    const int64_t elements = p.batch * p.k * p.n;
    const int64_t bytes = round_up(elements * p.element_bytes, sizeof(double));
    const bool is_new_weight =
        p.mode == lf::ProductMode::Packed && !device.kept.contains(p.b.array);
    if (is_new_weight && device.shared_bytes + bytes <= limits.shared_bytes) {
      device.kept[p.b.array] = {device.shared_bytes, elements};
      device.shared_bytes += bytes;
    }
  }
}

/// Deals the columns of the step's weights out among the processors, if all of them fit.
void divide_weights(DeviceSchedule& device, const Schedule& schedule, DeviceLimits limits) {
  std::map<int, DividedWeight> weights;
  int64_t bytes = 0;
  for (const lf::Product& p : step_products(schedule)) {
    if (p.mode != lf::ProductMode::Packed || p.batch * p.m != 1) {
      return;
    }
    const int64_t columns = ceil_div(p.n, limits.processors);
    if (weights.try_emplace(p.b.array, DividedWeight{bytes, p.k, p.n, columns}).second) {
      bytes += round_up(columns * p.k * p.element_bytes, sizeof(double));
    }
  }
  if (bytes <= limits.shared_bytes) {
    device.divided = std::move(weights);
    device.shared_bytes = bytes;
  }
}

bool may_fault(const Node& node) {
  const bool checks_pivots = node.op == Op::Cholesky || (node.op == Op::Lu && node.attributes[0]);
  return node.op == Op::CheckIndex || divides_integers(node) || checks_pivots;
}

void add_nest(DeviceSchedule& device, const Schedule& schedule, Phase phase, int index) {
  std::vector<DeviceTask>& tasks = device.tasks[static_cast<size_t>(phase)];
  const Nest& nest = std::get<Nest>(schedule.in(phase)[index]);
  int64_t cleared = 0;
  for (const Store& store : nest.stores) {
    cleared = std::max(cleared, store.clears ? schedule.slots[store.target.slot].elements : 0);
  }
  if (cleared > 0) {
    tasks.push_back({Kind::Clears, task_name(phase, index) + "_clear", index, {.items = cleared}});
  }
  tasks.push_back({Kind::Nest, task_name(phase, index), index, map_nest(schedule, nest)});
  for (const Id id : nest.nodes) {
    device.may_fault = device.may_fault || may_fault(schedule.loop.graph[id]);
  }
}

/// On a GPU, packed weights are plain row-major matrices.
lf::Product with_dense_packing(lf::Product p) {
  if (p.mode == lf::ProductMode::Packed) {
    p.b = {p.b.array, 0, p.k * p.n, p.n, 1};
  }
  return p;
}

void choose_recurrence(DeviceSchedule& device, bool is_resident) {
  const std::vector<DeviceTask>& step = device.in(Phase::Step);
  if (step.size() == 1 && step[0].map.keeps_to_itself) {
    device.recurrence = Recurrence::PerElement;
  } else if (is_resident && !step.empty()) {
    device.recurrence = Recurrence::BlockResident;
    for (const DeviceTask& task : step) {
      const int64_t wanted = round_up(task.map.threads(1, 1), kWarpThreads);
      device.resident_threads = std::clamp(wanted, device.resident_threads, kMostResidentThreads);
    }
  }
}

}  // namespace

DeviceSchedule schedule_for_device(const Schedule& schedule, DeviceLimits limits,
                                   bool (&suits_cublas)(const lf::Product&)) {
  DeviceSchedule device;
  const bool is_resident = fits_one_block(schedule);
  if (is_resident) {
    keep_weights(device, schedule, limits);
  } else if (!has_host_calls_per_step(schedule.loop)) {
    divide_weights(device, schedule, limits);
  }

  for (int number = 0; number < count_of(schedule.tasks); ++number) {
    const auto phase = static_cast<Phase>(number);
    for (int index = 0; index < count_of(schedule.in(phase)); ++index) {
      const Task& task = schedule.in(phase)[index];
      const std::string name = task_name(phase, index);
      std::vector<DeviceTask>& tasks = device.tasks[number];
      if (const auto* call = std::get_if<ProductCall>(&task)) {
        const lf::Product p = with_dense_packing(call->product);
        const bool in_block = is_resident && phase == Phase::Step;
        const bool by_cublas = !in_block && p.mode != lf::ProductMode::Pack && suits_cublas(p);
        tasks.push_back({by_cublas ? Kind::Cublas : Kind::Product, name, index, map_product(p), p});
      } else if (const auto* routine = std::get_if<RoutineCall>(&task)) {
        tasks.push_back({Kind::Routine, name, index, map_routine(schedule, *routine)});
        device.may_fault = device.may_fault || may_fault(schedule.loop.graph[routine->node]);
      } else if (const auto* host = std::get_if<HostCall>(&task)) {
        tasks.push_back({Kind::Host, name, host->number});
      } else {
        add_nest(device, schedule, phase, index);
      }
    }
  }
  choose_recurrence(device, is_resident);

  for (int index = 0; index < count_of(schedule.slots); ++index) {
    const Slot& slot = schedule.slots[index];
    if (slot.used) {
      device.slots.push_back(index);
    }
    if (slot.used && has_copy_per_row(slot)) {
      const ThreadMap map{.spreads_rows = false, .items = slot.elements};
      device.row_sums.push_back({Kind::RowSum, text("total_{}", slot.link), index, map});
    }
  }
  return device;
}

}  // namespace loopfuse
