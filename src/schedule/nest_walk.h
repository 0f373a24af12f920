#pragma once

#include <set>

#include "schedule/thread_map.h"

namespace loopfuse {

/// How a nest walks its domain: the loops, the element of each array that they reach, and the
/// reductions that stay in registers meanwhile.
class NestWalk {
 public:
  /// A walk for GPU threads, which take one element at a time.
  NestWalk(const Schedule& schedule, const Nest& nest) : NestWalk(schedule, nest, Dialect::Cuda) {}
  /// A walk for CPU vectors.
  NestWalk(const Schedule& schedule, const Nest& nest, int vector_bytes);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] const Nest& nest() const { return nest_; }
  [[nodiscard]] Dialect dialect() const { return dialect_; }
  [[nodiscard]] const std::set<int>& slots() const { return slots_; }
  /// All that the nest reads, with one stride per axis of its domain.
  [[nodiscard]] const std::vector<Access>& sources() const { return sources_; }
  /// The bytes of the widest element.
  [[nodiscard]] int64_t width() const { return width_; }

  [[nodiscard]] NestLoops loops() const;
  [[nodiscard]] int innermost() const { return count_of(axes_) - 1; }
  [[nodiscard]] int64_t extent(int axis) const { return axes_[axis].extent; }
  /// The loop that takes a vector at a time.
  [[nodiscard]] int lane_axis() const { return lane_axis_; }
  /// Whether the last vector of that loop has idle lanes.
  [[nodiscard]] bool has_partial_vector() const { return has_partial_vector_; }
  [[nodiscard]] bool has_whole_vector() const { return extent(lane_axis_) >= vector_lanes_; }
  /// How many iterations of one loop are taken at once. Each has its own running sums, so that one
  /// addition need not wait for the last, and they share what they load alike.
  [[nodiscard]] int64_t at_once() const { return at_once_; }
  /// That loop, or -1.
  [[nodiscard]] int widened_axis() const { return widened_axis_; }
  /// Whether the nest is large enough for CPU threads to divide its outermost loop, and allows it.
  [[nodiscard]] bool is_divided_among_threads() const;
  /// Whether an index is the same in every lane, so that a gather or scatter moves whole vectors.
  [[nodiscard]] bool is_uniform(Id index) const;

  /// Whether the value comes from memory.
  [[nodiscard]] bool is_loaded(Id id) const;
  /// These accesses have one stride per axis of the nest's domain.
  [[nodiscard]] Access source_of(Id id) const;
  [[nodiscard]] Access target_of(const Store& store) const;
  /// A gather's table, with the indexed axis left to the index.
  [[nodiscard]] Access table_of(Id gather) const;

  [[nodiscard]] int64_t stride_along(const Access& access, int axis) const;

  /// The outermost loop through which a reduction can run in a vector, or -1.
  [[nodiscard]] int held_from(const Store& store) const;
  /// Whether each running value is all that its target gets, which then needs no clearing.
  [[nodiscard]] bool replaces_target(const Store& store) const;
  /// Whether a scatter adds whole vectors, and so can keep one in a register while its index stays.
  [[nodiscard]] bool adds_in_runs(const Store& store) const;
  /// Whether the loop leaves one element of the store per iteration. Folding the lanes of many
  /// iterations together takes far fewer shuffles than folding each.
  [[nodiscard]] bool folds_together(const Store& store, int axis) const;

 private:
  /// A loop of the nest, and the innermost axis of the domain that it covers.
  struct Axis {
    int64_t extent;
    int innermost;
  };

  NestWalk(const Schedule& schedule, const Nest& nest, Dialect dialect);

  [[nodiscard]] Access over_domain(Access access, Id shaped_like) const;
  void survey();
  void merge_axes();
  void move_short_sums_inside();
  void choose_widened_axis();

  const Schedule& schedule_;
  const Graph& graph_;
  const Nest& nest_;
  Dialect dialect_;
  std::set<Id> local_;
  std::vector<Access> sources_;
  std::vector<Access> touched_;  // those, and the targets
  std::set<int> slots_;
  int64_t width_ = 4;
  std::vector<Axis> axes_;
  bool has_partial_vector_ = false;
  int lane_axis_ = 0;
  int64_t vector_lanes_ = 0;
  int64_t at_once_ = 1;
  int widened_axis_ = -1;
};

inline int64_t lane_stride(const Access& access) {
  return access.strides.empty() ? 0 : access.strides.back();
}

}  // namespace loopfuse
