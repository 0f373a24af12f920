// Ops whose results share memory with their argument, and the copies that write through them.

#include <algorithm>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value same(const Arguments& c) { return c.source(); }

Value reshaped(const Arguments& c) {
  if (c.has("dtype")) {
    c.refuse("a change of dtype");
  }
  return reshape(c.source(), c.result_shape());
}

Value squeezed_axes(const Arguments& c) {
  const Value x = c.source();
  const Ints axes = c.has("dim") && c.integers("dim").empty() ? Ints{} : c.axes("dim", x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != 1 || std::ranges::count(axes, axis) == 0) {
      shape.push_back(x.size(axis));
    }
  }
  return reshape(x, shape);
}

Value swapped(const Arguments& c, Arguments::Name first, Arguments::Name second) {
  const Value x = c.source();
  return x.rank() == 0 ? x : transpose(x, c.axis(first, x.rank()), c.axis(second, x.rank()));
}

Value reversed_axes(const Arguments& c) {
  Ints order = axis_range(0, c.source().rank());
  std::ranges::reverse(order);
  return permute(c.source(), order);
}

Value movedim(const Arguments& c) {
  const Value x = c.source();
  const Ints from = c.integers("source");
  const Ints to = c.integers("destination");
  Ints order(x.rank(), -1);
  Ints others = axis_range(0, x.rank());
  for (size_t i = 0; i < from.size(); ++i) {
    const int axis = wrap_axis(from[i], x.rank());
    order[wrap_axis(to[i], x.rank())] = axis;
    std::erase(others, axis);
  }
  for (const int64_t axis : others) {
    *std::ranges::find(order, -1) = axis;
  }
  return permute(x, order);
}

int64_t wrap_position(int64_t position, int64_t extent) {
  return position < 0 ? position + extent : position;
}

/// Python's rule for the bounds of a slice.
int64_t slice_bound(int64_t position, int64_t extent) {
  return std::clamp<int64_t>(wrap_position(position, extent), 0, extent);
}

Value sliced(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const int64_t start = slice_bound(c.integer("start", 0), x.size(axis));
  return slice(x, axis, start, c.result_shape().at(axis), c.integer("step", 1));
}

Value selected(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  return squeeze(slice(x, axis, wrap_position(c.integer("index"), x.size(axis)), 1), axis);
}

Value slice_scatter(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const int64_t start = slice_bound(c.integer("start", 0), x.size(axis));
  return replace_slice(x, c.as("src", x.dtype()), axis, start, c.integer("step"));
}

Value select_scatter(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const int64_t start = wrap_position(c.integer("index"), x.size(axis));
  return replace_slice(x, unsqueeze(c.as("src", x.dtype()), axis), axis, start, 1);
}

/// All ways of splitting give consecutive pieces, whose lengths the results show.
Values pieces(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  Values parts;
  int64_t start = 0;
  for (int i = 0; i < c.result_count(); ++i) {
    const int64_t length = c.result_shape(i).at(axis);
    parts.push_back(slice(x, axis, start, length));
    start += length;
  }
  if (start != x.size(axis) || c.has("tensor_indices_or_sections")) {
    c.refuse("pieces that overlap or depend on a tensor");
  }
  return parts;
}

Values unbind(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  Values parts;
  for (int64_t i = 0; i < x.size(axis); ++i) {
    parts.push_back(squeeze(slice(x, axis, i, 1), axis));
  }
  return parts;
}

Value unfold(const Arguments& c) {
  const int axis = c.axis("dimension", c.source().rank());
  const Value windows = window(c.source(), axis, c.integer("size"), c.integer("step"), 1);
  Ints order = axis_range(0, windows.rank());
  std::erase(order, axis);
  return permute(windows, joined(order, {axis}));
}

/// The order that moves the axes `dim1` and `dim2` to the end.
Ints matrix_last(const Arguments& c, int rank) {
  const int rows = wrap_axis(c.integer("dim1", 0), rank);
  const int columns = wrap_axis(c.integer("dim2", 1), rank);
  Ints order = axis_range(0, rank);
  std::erase(order, rows);
  std::erase(order, columns);
  return joined(order, {rows, columns});
}

/// Where a diagonal begins in a flattened matrix.
int64_t diagonal_start(int64_t offset, int64_t columns) {
  return offset >= 0 ? offset : -offset * columns;
}

Value diagonal(const Arguments& c, int64_t offset) {
  const Value x = permute(c.source(), matrix_last(c, c.source().rank()));
  const int axis = x.rank() - 2;
  return slice(flatten(x, axis, x.rank()), axis, diagonal_start(offset, x.size(-1)),
               c.result_shape().back(), x.size(-1) + 1);
}

Value diagonal_matrix(const Arguments& c, int64_t offset) {
  const Value x = c.source();
  const int axis = x.rank() - 1;
  const int64_t side = x.size(axis) + std::abs(offset);
  const Shape batch = extents(x.shape(), 0, axis);
  const Value zeros = constant(c.graph(), 0, x.dtype(), joined(batch, {side * side}));
  const Value flat = replace_slice(zeros, x, axis, diagonal_start(offset, side), side + 1);
  return unpermute(reshape(flat, joined(batch, {side, side})), matrix_last(c, x.rank() + 1));
}

Value diag(const Arguments& c) {
  const int64_t offset = c.integer("diagonal");
  return c.source().rank() == 1 ? diagonal_matrix(c, offset) : diagonal(c, offset);
}

Values broadcast_together(const Arguments& c) {
  Values values = c.tensors("tensors");
  for (Value& value : values) {
    value = broadcast(value, c.result_shape());
  }
  return values;
}

Value idle_dropout(const Arguments& c) {
  if (c.flag("train") && c.number("p") != 0) {
    c.refuse("random numbers drawn inside the kernel");
  }
  return c.source();
}

}  // namespace

Rules view_rules() {
  using C = const Arguments&;
  constexpr Sharing kView = Sharing::View;
  return {
      {"alias lift_fresh positive resolve_conj resolve_neg conj real", same, kView},
      {"detach", [](C c) { return detach(c.source()); }, kView},
      {"_neg_view", [](C c) { return -c.source(); }, kView},
      {"dropout feature_dropout alpha_dropout", idle_dropout, kView},
      {"view view_as _unsafe_view _reshape_alias unflatten", reshaped, kView},
      {"squeeze", squeezed_axes, kView},
      {"unsqueeze", [](C c) { return unsqueeze(c.source(), c.axis("dim", c.source().rank() + 1)); },
       kView},
      {"expand expand_as broadcast_to", [](C c) { return broadcast(c.source(), c.result_shape()); },
       kView},

      {"permute", [](C c) { return permute(c.source(), c.axes("dims", c.source().rank())); },
       kView},
      {"transpose swapdims", [](C c) { return swapped(c, "dim0", "dim1"); }, kView},
      {"swapaxes", [](C c) { return swapped(c, "axis0", "axis1"); }, kView},
      {"t numpy_T", reversed_axes, kView},
      {"mT", [](C c) { return transpose(c.source()); }, kView},
      {"movedim moveaxis", movedim, kView},

      {"slice narrow", sliced, kView},
      {"select", selected, kView},
      {"split unsafe_split split_with_sizes unsafe_split_with_sizes", pieces, kView},
      {"chunk unsafe_chunk tensor_split", pieces, kView},
      {"unbind", unbind, kView},
      {"unfold", unfold, kView},
      {"diagonal", [](C c) { return diagonal(c, c.integer("offset")); }, kView},

      {"broadcast_tensors", broadcast_together, Sharing::Unknown},
      {"contiguous", same, Sharing::Unknown},
      {"reshape reshape_as flatten ravel", reshaped, Sharing::Unknown},
      {"to type_as", [](C c) { return cast(c.source(), c.result_dtype()); }, Sharing::Unknown},

      {"clone lift_fresh_copy", same},
      {"_to_copy", [](C c) { return cast(c.source(), c.result_dtype()); }},
      {"copy", [](C c) { return broadcast(c.as("src", c.result_dtype()), c.result_shape()); }},
      {"slice_scatter", slice_scatter},
      {"select_scatter", select_scatter},
      {"diagonal_copy", [](C c) { return diagonal(c, c.integer("offset")); }},
      {"diag_embed", [](C c) { return diagonal_matrix(c, c.integer("offset")); }},
      {"diag", diag},
  };
}

}  // namespace loopfuse
