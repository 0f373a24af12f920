#include "schedule/thread_map.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace loopfuse {
namespace {

/// Whether two iterations of `loop` write different elements, whatever the other loops do. They do
/// if finer loops stay within one stride, and coarser ones jump over all of this loop's reach.
bool separates(const Access& target, const Ints& extents, int loop) {
  const int64_t stride = std::abs(target.strides[loop]);
  int64_t finer_reach = 0;
  int64_t coarser_unit = 0;
  for (int other = 0; other < count_of(extents); ++other) {
    const int64_t other_stride = std::abs(target.strides[other]);
    if (other_stride > stride) {
      coarser_unit = std::gcd(coarser_unit, other_stride);
    } else if (other != loop) {
      finer_reach += other_stride * (extents[other] - 1);
    }
  }
  const int64_t reach = finer_reach + stride * (extents[loop] - 1);
  return finer_reach < stride && (coarser_unit == 0 || reach < coarser_unit);
}

/// Whether an iteration of `loop` has the elements that store number `store` writes to itself.
bool owns(const Nest& nest, const NestLoops& loops, int store, int loop) {
  if (nest.stores[store].combine == Combine::Assign && nest.stores[store].index < 0) {
    return true;
  }
  const Access& target = loops.targets[store];
  const auto agrees = [&](const Access& other) {
    return other.slot != target.slot || other.strides[loop] == target.strides[loop];
  };
  return separates(target, loops.extents, loop) && std::ranges::all_of(loops.targets, agrees);
}

bool is_elementwise(const Graph& graph, const Nest& nest, const NestLoops& loops) {
  for (const Access& target : loops.targets) {
    for (const Access& other : loops.touched) {
      if (other.slot == target.slot &&
          (other.offset != target.offset || other.strides != target.strides)) {
        return false;
      }
    }
  }
  return std::ranges::none_of(nest.nodes, [&](Id id) { return graph[id].op == Op::Gather; }) &&
         std::ranges::none_of(nest.stores, [](const Store& s) { return s.clears || s.index >= 0; });
}

}  // namespace

ThreadMap map_threads(const Schedule& schedule, const Nest& nest, const NestLoops& loops) {
  const int innermost = count_of(loops.extents) - 1;
  ThreadMap map{.spreads = std::vector<bool>(loops.extents.size(), true)};
  bool suits_lanes = true;
  for (int i = 0; i < count_of(nest.stores); ++i) {
    const Store& store = nest.stores[i];
    for (int loop = 0; loop <= innermost; ++loop) {
      map.spreads[loop] = map.spreads[loop] && owns(nest, loops, i, loop);
    }
    const bool folds = store.index < 0 && loops.targets[i].strides.back() == 0;
    suits_lanes = suits_lanes && (folds || owns(nest, loops, i, innermost));

    const Slot& slot = schedule.slots[store.target.slot];
    const bool is_total = store.combine != Combine::Assign && !store.clears;
    const bool rows_share_it = slot.storage == Storage::Partial && !has_copy_per_row(slot);
    map.spreads_steps = map.spreads_steps && !is_total;
    map.spreads_rows = map.spreads_rows && !rows_share_it;
  }
  for (int loop = 0; loop <= innermost; ++loop) {
    map.items *= map.spreads[loop] ? loops.extents[loop] : 1;
  }
  if (suits_lanes && !map.spreads[innermost]) {
    const auto most = static_cast<uint64_t>(std::min(loops.extents.back(), kWarpThreads));
    map.lanes = static_cast<int64_t>(std::bit_floor(most));
  }
  map.keeps_to_itself = map.spreads_rows && is_elementwise(schedule.loop.graph, nest, loops);
  return map;
}

}  // namespace loopfuse
