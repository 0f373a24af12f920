#include "schedule/nest_walk.h"

#include <algorithm>
#include <cstdlib>
#include <map>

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

}  // namespace

NestWalk::NestWalk(const Schedule& schedule, const Nest& nest, Dialect dialect)
    : schedule_(schedule),
      graph_(schedule.loop.graph),
      nest_(nest),
      dialect_(dialect),
      local_(nest.nodes.begin(), nest.nodes.end()) {
  survey();
  merge_axes();
  lane_axis_ = innermost();
}

NestWalk::NestWalk(const Schedule& schedule, const Nest& nest, int vector_bytes)
    : NestWalk(schedule, nest, Dialect::Cpu) {
  vector_lanes_ = vector_bytes / width_;
  has_partial_vector_ = axes_.back().extent % vector_lanes_ != 0;
  move_short_sums_inside();
  choose_widened_axis();
}

void NestWalk::survey() {
  const auto note_value = [&](Id id) {
    width_ = std::max(width_, size_of(graph_[id].dtype));
    if (is_loaded(id)) {
      touched_.push_back(source_of(id));
    }
  };
  // An index that all lanes share need not fit a vector of the values' size.
  const auto note_index = [&](Id id) {
    const int64_t width = width_;
    note_value(id);
    width_ = is_uniform(id) ? width : width_;
  };
  for (const Id id : nest_.nodes) {
    note_value(id);
    if (graph_[id].op == Op::Gather) {
      touched_.push_back(table_of(id));
      note_index(graph_[id].operands[1]);
    } else {
      std::ranges::for_each(graph_[id].operands, note_value);
    }
  }
  for (const Store& store : nest_.stores) {
    note_value(store.value);
    if (store.index >= 0) {
      note_index(store.index);
    }
  }
  sources_ = touched_;
  for (const Store& store : nest_.stores) {
    touched_.push_back(target_of(store));
  }
  for (const Access& access : touched_) {
    slots_.insert(access.slot);
  }
}

/// Neighbouring axes become one loop where every access runs straight through both.
void NestWalk::merge_axes() {
  for (int axis = 0; axis < count_of(nest_.domain); ++axis) {
    const int64_t extent = nest_.domain[axis];
    const bool continues = axis > 0 && std::ranges::all_of(touched_, [&](const Access& access) {
                             return access.strides[axis - 1] == access.strides[axis] * extent;
                           });
    if (continues) {
      axes_.back() = {axes_.back().extent * extent, axis};
    } else {
      axes_.push_back({extent, axis});
    }
  }
  if (axes_.empty()) {
    axes_.push_back({1, -1});
  }
}

/// Loops that only add a few terms to each target, or add to a few vectors, go inside the loop over
/// vectors, so that the sums stay in registers.
void NestWalk::move_short_sums_inside() {
  constexpr int64_t kMostTerms = 32;  // covers the 25 taps of a 5x5 convolution
  constexpr int64_t kFewVectors = 8;  // so few are too close together to add up in memory
  const bool is_narrow = axes_[lane_axis_].extent <= kFewVectors * vector_lanes_;
  std::vector<Access> sums;
  for (const Store& store : nest_.stores) {
    if (store.index >= 0 ||
        (store.combine != Combine::Assign && lane_stride(target_of(store)) == 0)) {
      return;
    }
    if (store.combine != Combine::Assign) {
      sums.push_back(target_of(store));
    }
  }
  int64_t terms = 1;
  for (int axis = lane_axis_ - 1; axis >= 0 && !sums.empty(); --axis) {
    const auto is_summed = [&](const Access& sum) { return stride_along(sum, axis) == 0; };
    const bool is_short = is_narrow || terms * axes_[axis].extent <= kMostTerms;
    if (is_short && std::ranges::all_of(sums, is_summed)) {
      terms *= axes_[axis].extent;
      const auto moved = axes_.begin() + axis;
      std::rotate(moved, moved + 1, axes_.begin() + lane_axis_ + 1);
      --lane_axis_;
    }
  }
}

/// The loop over vectors; or, if that has only one, the loop around the running sums.
void NestWalk::choose_widened_axis() {
  constexpr int64_t kMostAtOnce = 8;       // two units, each with a latency of four cycles
  constexpr int64_t kMostStatements = 20;  // a longer body hides that latency by itself
  std::set<int> held;
  bool folds = false;
  for (const Store& store : nest_.stores) {
    if (held_from(store) >= 0) {
      held.insert(held_from(store));
      folds = folds || lane_stride(target_of(store)) == 0;
    }
  }
  int axis = lane_axis_;
  int64_t iterations = ceil_div(axes_[axis].extent, vector_lanes_);
  if (iterations == 1 && held.size() == 1 && !folds && *held.begin() > 0) {
    axis = *held.begin() - 1;
    iterations = axes_[axis].extent;
  }
  const int64_t statements = count_of(nest_.nodes) + count_of(nest_.stores);
  const int64_t most =
      std::clamp<int64_t>(kMostStatements / statements, 1, folds ? kMostAtOnce / 2 : kMostAtOnce);
  at_once_ = held.empty() ? 1 : ceil_div(iterations, ceil_div(iterations, most));
  widened_axis_ = at_once_ > 1 ? axis : -1;
}

NestLoops NestWalk::loops() const {
  const auto per_loop = [&](const Access& access) {
    Access merged{.slot = access.slot, .offset = access.offset};
    for (const Axis& axis : axes_) {
      merged.strides.push_back(access.strides.empty() ? 0 : access.strides[axis.innermost]);
    }
    return merged;
  };
  NestLoops loops;
  std::ranges::transform(axes_, std::back_inserter(loops.extents), &Axis::extent);
  std::ranges::transform(sources_, std::back_inserter(loops.sources), per_loop);
  for (const Store& store : nest_.stores) {
    loops.targets.push_back(per_loop(target_of(store)));
  }
  return loops;
}

bool NestWalk::is_loaded(Id id) const {
  return graph_[id].op != Op::Constant && !local_.contains(skip_unit_reshapes(graph_, id));
}

Access NestWalk::over_domain(Access access, Id shaped_like) const {
  Ints strides;
  for (int axis = 0; axis < graph_[shaped_like].rank(); ++axis) {
    if (graph_[shaped_like].shape[axis] != 1) {
      strides.push_back(access.strides[axis]);
    }
  }
  access.strides = std::move(strides);
  return access;
}

Access NestWalk::source_of(Id id) const { return over_domain(schedule_.accesses[id], id); }

Access NestWalk::target_of(const Store& store) const {
  return over_domain(store.target, store.value);
}

Access NestWalk::table_of(Id gather) const {
  Access table = schedule_.accesses[graph_[gather].operands[0]];
  table.strides[graph_[gather].axis()] = 0;
  return over_domain(table, gather);
}

int64_t NestWalk::stride_along(const Access& access, int axis) const {
  return access.strides.empty() ? 0 : access.strides[axes_[axis].innermost];
}

bool NestWalk::is_divided_among_threads() const {
  const auto spans_nest = [&](const Store& store) { return held_from(store) == 0; };
  if (operations_of(nest_) < kOperationsPerMember ||
      std::ranges::any_of(nest_.stores, spans_nest)) {
    return false;
  }
  const NestLoops merged = loops();
  for (int store = 0; store < count_of(nest_.stores); ++store) {
    if (!owns(nest_, merged, store, 0)) {
      return false;
    }
  }
  return true;
}

bool NestWalk::is_uniform(Id index) const {
  if (dialect_ != Dialect::Cpu) {
    return false;
  }
  const bool is_one_number = nest_.domain.empty() || graph_[index].op == Op::Constant;
  return is_one_number || (is_loaded(index) && lane_stride(source_of(index)) == 0);
}

int NestWalk::held_from(const Store& store) const {
  if (store.index >= 0 || store.combine == Combine::Assign || nest_.domain.empty() ||
      dialect_ != Dialect::Cpu) {
    return -1;
  }
  const Access target = target_of(store);
  const bool is_one_vector = axes_[lane_axis_].extent <= vector_lanes_;
  const bool folds = lane_stride(target) == 0;
  if (!folds && !is_one_vector) {
    return lane_axis_ < innermost() ? lane_axis_ + 1 : -1;
  }
  int axis = lane_axis_;
  while (axis > 0 && stride_along(target, axis - 1) == 0) {
    --axis;
  }
  return folds || axis < innermost() ? axis : -1;
}

bool NestWalk::replaces_target(const Store& store) const {
  const int held = held_from(store);
  if (!store.clears || held < 0) {
    return false;
  }
  const Access target = target_of(store);
  std::map<int64_t, int64_t> extents;  // of the loops that choose an element, by their strides
  for (int axis = 0; axis <= innermost(); ++axis) {
    const int64_t stride = stride_along(target, axis);
    const bool chooses = axis < held || stride != 0;
    if (chooses && !extents.emplace(stride, axes_[axis].extent).second) {
      return false;
    }
  }
  int64_t covered = 1;
  for (const auto& [stride, extent] : extents) {
    if (stride != covered) {
      return false;
    }
    covered *= extent;
  }
  return covered == schedule_.slots[target.slot].elements;
}

bool NestWalk::adds_in_runs(const Store& store) const {
  const auto shares_target = [&](const Store& other) {
    return other.target.slot == store.target.slot;
  };
  return store.index >= 0 && store.combine == Combine::Add && is_uniform(store.index) &&
         is_float(graph_[store.value].dtype) && lane_stride(target_of(store)) == 1 &&
         axes_[lane_axis_].extent == vector_lanes_ && innermost() > 0 &&
         std::ranges::count_if(nest_.stores, shares_target) == 1;
}

bool NestWalk::folds_together(const Store& store, int axis) const {
  return held_from(store) == axis + 1 && lane_stride(target_of(store)) == 0 &&
         axes_[axis].extent >= vector_lanes_;
}

}  // namespace loopfuse
