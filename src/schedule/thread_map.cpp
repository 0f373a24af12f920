#include "schedule/thread_map.h"

#include <algorithm>
#include <bit>

namespace loopfuse {

void ThreadMap::share_terms(int64_t available) {
  constexpr int64_t kSectorLanes = 8;  // memory is read 32 bytes at a time
  constexpr int64_t kTermsPerLane = 8;
  if (!folds) {
    return;
  }
  const int64_t fewest = has_adjacent_terms ? std::max(kSectorLanes, terms / kTermsPerLane) : 1;
  const int64_t most = spreads_steps ? std::min(terms, kWarpThreads) : kWarpThreads;
  const int64_t wanted = std::min(std::max(available / items, fewest), most);
  lanes = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
}

ThreadMap map_threads(const Schedule& schedule, const Nest& nest, const NestLoops& loops,
                      Phase phase) {
  const Store& store = nest.stores.at(0);
  const Slot& slot = schedule.slots[store.target.slot];
  ThreadMap map{.spreads_steps = !(is_total(store) && takes_many_steps(phase)),
                .spreads_rows = slot.storage != Storage::Partial || has_copy_per_row(slot)};
  for (int loop = 0; loop < count_of(loops.extents); ++loop) {
    const bool is_plain = store.combine == Combine::Assign && store.index < 0;
    map.spreads.push_back(is_plain || loops.extents[loop] == 1 ||
                          loops.targets[0].strides[loop] != 0);
    (map.spreads.back() ? map.items : map.terms) *= loops.extents[loop];
  }
  if (store.index < 0) {
    map.folds = map.terms > 1 || !map.spreads_steps;
    map.has_adjacent_terms = map.terms > 1 && !map.spreads.back();
  } else if (!map.spreads_rows) {
    // Every owner looks at every index, so more than fill a large GPU would only take longer.
    constexpr uint64_t kMostThreads = 1 << 16;
    const uint64_t targets = ceil_div(slot.elements, map.items);
    map.owners = static_cast<int64_t>(
        std::bit_floor(std::clamp<uint64_t>(kMostThreads / map.items, 1, targets)));
  }
  return map;
}

bool keeps_to_itself(const Schedule& schedule, const Nest& nest, const NestLoops& loops) {
  const auto is_written = [&](int slot) {
    return std::ranges::count(loops.targets, slot, &Access::slot) > 0;
  };
  for (const Access& target : loops.targets) {
    const auto differs = [&](const Access& other) {
      return other.slot == target.slot && other != target;
    };
    if (std::ranges::any_of(loops.sources, differs) ||
        std::ranges::any_of(loops.targets, differs)) {
      return false;
    }
  }
  const auto gathers_from_state = [&](Id id) {
    const Node& node = schedule.loop.graph[id];
    return node.op == Op::Gather && is_written(schedule.accesses[node.operands[0]].slot);
  };
  return std::ranges::none_of(nest.nodes, gathers_from_state) &&
         std::ranges::none_of(nest.stores, [](const Store& s) { return s.clears || s.index >= 0; });
}

}  // namespace loopfuse
