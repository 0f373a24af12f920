#pragma once

#include <algorithm>

#include "ir/graph.h"

/// How rows pass through each kind of op, for the op table.
namespace loopfuse::rows {

inline int mixed(const RowQuestion& /*question*/) { return kMixesRows; }
inline int same(const RowQuestion& q) { return q.axis; }
inline int off_axis(const RowQuestion& q) { return q.axis == q.node.axis() ? kMixesRows : q.axis; }

/// No axis may be split. That is always right, so a new op can start with it.
inline constexpr RowRule kMixesAll{mixed, mixed};
inline constexpr RowRule kKeepsAll{same, same};
/// Keeps all but the axis that the op works along.
inline constexpr RowRule kMixesItsAxis{off_axis, off_axis};

/// An axis stands for rows when they are its outermost factor, so `view(batch * heads, -1)` keeps
/// them. Reshaping preserves that for the axis with as many elements before it.
inline int reshaped(const RowQuestion& q, const Shape& from, const Shape& to) {
  const int64_t before = element_count(std::span(from).first(q.axis));
  for (int i = 0; i < count_of(to); ++i) {
    if (to[i] % q.rows == 0 && element_count(std::span(to).first(i)) == before) {
      return i;
    }
  }
  return kMixesRows;
}

inline constexpr RowRule kReshape{
    [](const RowQuestion& q) { return reshaped(q, q.operand_shape, q.node.shape); },
    [](const RowQuestion& q) { return reshaped(q, q.node.shape, q.operand_shape); }};

inline constexpr RowRule kPermute{
    [](const RowQuestion& q) {
      const Ints& order = q.node.attributes;
      return static_cast<int>(std::ranges::find(order, q.axis) - order.begin());
    },
    [](const RowQuestion& q) { return static_cast<int>(q.node.attributes[q.axis]); }};

inline constexpr RowRule kBroadcast{
    same, [](const RowQuestion& q) { return q.operand_shape[q.axis] == 1 ? kNoRowAxis : q.axis; }};

inline constexpr RowRule kReduction{
    [](const RowQuestion& q) { return q.node.shape[q.axis] == 1 ? kMixesRows : q.axis; }, same};

inline int into_windows(const RowQuestion& q) {
  return q.axis > q.node.axis() ? q.axis + 1 : off_axis(q);
}

inline int out_of_windows(const RowQuestion& q) {
  const int axis = q.axis > q.node.axis() ? q.axis - 1 : q.axis;
  return axis == q.node.axis() ? kMixesRows : axis;
}

inline constexpr RowRule kWindow{into_windows, out_of_windows};
inline constexpr RowRule kUnwindow{out_of_windows, into_windows};

/// Each row of the index may look anywhere along the table's indexed axis.
inline bool is_indexed(const RowQuestion& q) { return q.position == 0 && q.axis == q.node.axis(); }

inline constexpr RowRule kGather{
    [](const RowQuestion& q) { return is_indexed(q) ? kMixesRows : q.axis; },
    [](const RowQuestion& q) { return is_indexed(q) ? kNoRowAxis : q.axis; }};

/// A product sums over the left operand's last axis, and over the right one's last but one.
inline bool is_summed(const RowQuestion& q) { return q.axis == q.node.rank() - 1 - q.position; }

inline constexpr RowRule kMatmul{
    [](const RowQuestion& q) { return is_summed(q) ? kMixesRows : q.axis; },
    [](const RowQuestion& q) { return is_summed(q) ? kNoRowAxis : q.axis; }};

inline int only_batch(const RowQuestion& q) { return q.axis == 0 ? 0 : kMixesRows; }

inline constexpr RowRule kEachMatrix{only_batch, only_batch};

/// The right-hand sides come last. Each of their columns is a system of its own.
inline bool is_right_side(const RowQuestion& q) {
  return q.position == count_of(q.node.operands) - 1;
}

inline constexpr RowRule kSolve{
    [](const RowQuestion& q) { return q.axis == 2 && is_right_side(q) ? 2 : only_batch(q); },
    [](const RowQuestion& q) {
      const int of_columns = is_right_side(q) ? 2 : kNoRowAxis;
      return q.axis == 2 ? of_columns : only_batch(q);
    }};

}  // namespace loopfuse::rows
