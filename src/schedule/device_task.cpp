#include "schedule/device_task.h"

#include <algorithm>
#include <bit>

#include "ir/error.h"
#include "ir/text.h"
#include "schedule/nest_walk.h"

namespace loopfuse {
namespace {

using Kind = DeviceTask::Kind;
using Way = Touch::Way;

ThreadMap map_product(const lf::Product& p) {
  if (p.mode == lf::ProductMode::Pack) {
    return {.items = p.batch * p.k * p.n};
  }
  return {.spreads_steps = p.mode != lf::ProductMode::Add && p.mode != lf::ProductMode::Sum,
          .spreads_rows = p.mode != lf::ProductMode::Sum,
          .items = p.batch * p.m * p.n,
          .terms = p.k,
          .folds = true,
          .has_adjacent_terms = p.n == 1 ? p.a.column == 1 : p.b.row == 1};
}

/// How many multiply-adds or comparisons one call of a routine makes in turn.
int64_t terms_of_call(const Graph& graph, const Node& routine) {
  const Shape& first = graph[routine.operands[0]].shape;
  const int64_t n = first[2];
  switch (routine.op) {
    case Op::Order:
      return n;
    case Op::Cholesky:
    case Op::Lu:
      return ceil_div(n * n * n, 3);
    case Op::Merge:
    case Op::Search:
      return std::bit_width(static_cast<uint64_t>(n));
    case Op::Segments:
      return ceil_div(first[1], routine.shape[1]);  // on average
    default:
      return n * n;
  }
}

ThreadMap map_routine(const Graph& graph, const Node& routine) {
  // The driver reserves a thread's working matrices for all the threads that the GPU can hold.
  constexpr int64_t kLargestSide = 16;
  constexpr int64_t kMostKeys = 1 << 12;  // all pairs are compared
  const int64_t n = graph[routine.operands[0]].shape[2];
  const bool factorises = routine.op == Op::Cholesky || routine.op == Op::Lu;
  if (factorises && n > kLargestSide) {
    throw BuildError(text("on a GPU, line {} factorises a matrix of more than {} rows",
                          routine.origin.line, kLargestSide));
  }
  if (routine.op == Op::Order && n > kMostKeys) {
    throw BuildError(
        text("on a GPU, line {} sorts more than {} keys", routine.origin.line, kMostKeys));
  }
  return {.items = routine.shape[0] * columns_of(graph, routine, Dialect::Cuda),
          .terms = terms_of_call(graph, routine)};
}

/// On a GPU, a packed weight is a plain matrix. A row times it reads down the columns.
lf::Product with_plain_packing(lf::Product p, bool is_for_rows) {
  const auto packed = [&](int array) {
    return is_for_rows ? lf::Matrices{array, 0, p.k * p.n, 1, p.k}
                       : lf::Matrices{array, 0, p.k * p.n, p.n, 1};
  };
  if (p.mode == lf::ProductMode::Packed) {
    p.b = packed(p.b.array);
  } else if (p.mode == lf::ProductMode::Pack) {
    p.m = 1;
    p.c = packed(p.c.array);
  }
  return p;
}

/// Whether the recurrence multiplies single rows by the weight of this product.
bool has_weight_for_rows(const Schedule& schedule, const lf::Product& p) {
  const int weight = p.mode == lf::ProductMode::Pack ? p.c.array : p.b.array;
  return std::ranges::any_of(schedule.in(Phase::Step), [&](const Task& task) {
    const auto* call = std::get_if<ProductCall>(&task);
    return call != nullptr && call->product.b.array == weight &&
           call->product.batch * call->product.m == 1;
  });
}

void add_nest(DeviceTasks& tasks, const Schedule& schedule, Phase phase, int index) {
  const Nest& nest = std::get<Nest>(schedule.in(phase)[index]);
  const ThreadMap map = map_threads(schedule, nest, NestWalk(schedule, nest).loops(), phase);
  int64_t cleared = 0;
  for (const Store& store : nest.stores) {
    cleared = std::max(cleared, store.clears ? schedule.slots[store.target.slot].elements : 0);
  }
  if (cleared > 0 && !replaces_targets(schedule, nest, map)) {
    tasks.push_back({Kind::Clears, task_name(phase, index) + "_clear", index, {.items = cleared}});
  }
  tasks.push_back({Kind::Nest, task_name(phase, index), index, map});
}

std::vector<Touch> touches_of_nest(const Schedule& schedule, const DeviceTask& task) {
  const Nest& nest = std::get<Nest>(schedule.in(Phase::Step)[task.index]);
  const NestLoops loops = NestWalk(schedule, nest).loops();
  const int64_t period = period_of(task);
  const auto period_in = [&](const Access& access) {
    return period > 0 && access.strides[0] == 1 && access.offset % period == 0 ? period : 0;
  };
  std::vector<Touch> touches;
  for (int i = 0; i < count_of(nest.stores); ++i) {
    const Store& store = nest.stores[i];
    const bool is_plain = store.combine == Combine::Assign && store.index < 0;
    if (task.kind == Kind::Nest) {
      const bool is_fresh =
          is_plain || (store.clears && replaces_targets(schedule, nest, task.map));
      touches.push_back({store.target.slot, is_fresh ? Way::Writes : Way::Updates, store.next_step,
                         store.index < 0 ? period_in(loops.targets[i]) : 0});
    } else if (store.clears) {
      touches.push_back({store.target.slot, Way::Writes});
    }
  }
  if (task.kind == Kind::Clears) {
    return touches;
  }
  for (const Access& source : loops.sources) {
    touches.push_back({source.slot, Way::Reads, false, period_in(source)});
  }
  for (const Id id : nest.nodes) {
    if (const Node& node = schedule.loop.graph[id]; node.op == Op::Gather) {
      touches.push_back({schedule.accesses[node.operands[0]].slot, Way::Reads});
    }
  }
  return touches;
}

std::optional<Level> level_of_sizes(const Schedule& schedule, const Task& task) {
  Ints sizes;
  std::set<int> slots;
  if (const auto* nest = std::get_if<Nest>(&task)) {
    sizes = nest->domain;
    slots = NestWalk(schedule, *nest).slots();
  } else if (const auto* call = std::get_if<ProductCall>(&task)) {
    const lf::Product& p = call->product;
    sizes = {p.batch, p.mode == lf::ProductMode::Pack ? 1 : p.m, p.n, p.k};
    slots = {p.a.array, p.b.array, p.c.array};
  } else if (const auto* routine = std::get_if<RoutineCall>(&task)) {
    sizes = schedule.loop.graph[routine->node].shape;
    for (const Id operand : schedule.loop.graph[routine->node].operands) {
      slots.insert(schedule.accesses[operand].slot);
    }
  }
  for (const int slot : slots) {
    sizes.push_back(schedule.slots[slot].elements);
  }
  const Extents& extents = schedule.loop.graph.extents();
  return is_sized(extents, sizes) ? std::optional(level_of(extents, sizes)) : std::nullopt;
}

}  // namespace

lf::Product resized(lf::Product product, const Resizer& resize) {
  for (lf::Index* size : {&product.batch, &product.m, &product.n, &product.k}) {
    *size = resize(*size);
  }
  for (lf::Matrices* of : {&product.a, &product.b, &product.c}) {
    *of = {of->array, of->offset, resize(of->batch), resize(of->row), resize(of->column)};
  }
  return product;
}

DeviceTasks list_device_tasks(const Schedule& schedule, Phase phase) {
  DeviceTasks tasks;
  for (int index = 0; index < count_of(schedule.in(phase)); ++index) {
    const Task& task = schedule.in(phase)[index];
    const std::string name = task_name(phase, index);
    const size_t first = tasks.size();
    if (const auto* call = std::get_if<ProductCall>(&task)) {
      const lf::Product p =
          with_plain_packing(call->product, has_weight_for_rows(schedule, call->product));
      tasks.push_back({Kind::Product, name, index, map_product(p), p});
    } else if (const auto* routine = std::get_if<RoutineCall>(&task)) {
      const Graph& graph = schedule.loop.graph;
      tasks.push_back({Kind::Routine, name, index, map_routine(graph, graph[routine->node])});
    } else if (const auto* host = std::get_if<HostCall>(&task)) {
      tasks.push_back({Kind::Host, name, host->number});
    } else {
      add_nest(tasks, schedule, phase, index);
    }
    for (DeviceTask& added : std::span(tasks).subspan(first)) {
      added.sized = level_of_sizes(schedule, task);
    }
  }
  return tasks;
}

bool replaces_targets(const Schedule& schedule, const Nest& nest, const ThreadMap& map) {
  return map.folds && std::ranges::all_of(nest.stores, [&](const Store& store) {
           return !store.clears || schedule.slots[store.target.slot].elements == map.items;
         });
}

int64_t period_of(const DeviceTask& task) {
  const bool is_one_loop = task.map.spreads.size() == 1 && task.map.spreads[0] && !task.map.folds;
  return task.kind == Kind::Nest && is_one_loop && !task.sized ? task.map.items : 0;
}

std::vector<Touch> touches_of(const Schedule& schedule, const DeviceTask& step_task) {
  if (step_task.kind == Kind::Host) {
    return {};
  }
  if (step_task.kind == Kind::Product) {
    const lf::Product& p = step_task.product;
    return {{p.c.array, step_task.map.spreads_steps ? Way::Writes : Way::Updates},
            {p.a.array, Way::Reads},
            {p.b.array, Way::Reads}};
  }
  if (step_task.kind == Kind::Routine) {
    const Id id = std::get<RoutineCall>(schedule.in(Phase::Step)[step_task.index]).node;
    std::vector<Touch> touches{{schedule.accesses[id].slot, Way::Writes}};
    for (const Id operand : schedule.loop.graph[id].operands) {
      touches.push_back({schedule.accesses[operand].slot, Way::Reads});
    }
    return touches;
  }
  return touches_of_nest(schedule, step_task);
}

}  // namespace loopfuse
