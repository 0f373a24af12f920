#include "schedule/split_nests.h"

#include <algorithm>
#include <map>
#include <set>

#include "schedule/nest_walk.h"

namespace loopfuse {
namespace {

/// Along what a store writes one element more than once. The least is to write each just once.
struct Collisions {
  int scatter = 0;        // each has a number of its own
  bool of_steps = false;  // in a phase that takes many at once
  std::set<int> axes = {};

  auto operator<=>(const Collisions&) const = default;
};

Collisions collisions_of(const NestWalk& walk, int number, Phase phase) {
  const Store& store = walk.nest().stores[number];
  if (store.index >= 0) {
    return {.scatter = number + 1};
  }
  Collisions collisions{.of_steps = is_total(store) && takes_many_steps(phase)};
  const Ints strides = walk.target_of(store).strides;
  for (int axis = 0; axis < count_of(strides); ++axis) {
    if (store.combine != Combine::Assign && strides[axis] == 0) {
      collisions.axes.insert(axis);
    }
  }
  return collisions;
}

/// The nodes that `stores` need, but for those that are `in_memory` by then.
std::vector<Id> nodes_for(const Graph& graph, const Nest& nest, const std::vector<Store>& stores,
                          const std::set<Id>& in_memory) {
  std::set<Id> needed;
  for (const Store& store : stores) {
    needed.insert(skip_unit_reshapes(graph, store.value));
    if (store.index >= 0) {
      needed.insert(skip_unit_reshapes(graph, store.index));
    }
  }
  std::vector<Id> nodes;
  for (int i = count_of(nest.nodes) - 1; i >= 0; --i) {
    if (const Id id = nest.nodes[i]; needed.contains(id) && !in_memory.contains(id)) {
      nodes.push_back(id);
      for (const Id operand : graph[id].operands) {
        needed.insert(skip_unit_reshapes(graph, operand));
      }
    }
  }
  std::ranges::reverse(nodes);
  return nodes;
}

void add_pieces(std::vector<Task>& tasks, const Schedule& schedule, const Nest& nest, Phase phase) {
  const NestWalk walk(schedule, nest);
  std::map<Collisions, std::vector<Store>> pieces;
  for (int i = 0; i < count_of(nest.stores); ++i) {
    pieces[collisions_of(walk, i, phase)].push_back(nest.stores[i]);
  }
  std::set<Id> in_memory;
  for (const auto& [collisions, stores] : pieces) {
    tasks.emplace_back(
        Nest{nest.domain, nodes_for(schedule.loop.graph, nest, stores, in_memory), stores});
    for (const Store& store : stores) {
      if (store.combine == Combine::Assign && !store.next_step &&
          store.target == schedule.accesses[store.value]) {
        in_memory.insert(store.value);
      }
    }
  }
}

}  // namespace

void split_nests(Schedule& schedule) {
  for (int phase = 0; phase < count_of(schedule.tasks); ++phase) {
    std::vector<Task> tasks;
    for (const Task& task : schedule.tasks[phase]) {
      if (const auto* nest = std::get_if<Nest>(&task)) {
        add_pieces(tasks, schedule, *nest, static_cast<Phase>(phase));
      } else {
        tasks.push_back(task);
      }
    }
    schedule.tasks[phase] = std::move(tasks);
  }
}

}  // namespace loopfuse
