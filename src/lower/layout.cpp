// Copies that rearrange elements: joining, repeating, rolling and padding.

#include <algorithm>

#include "ir/matrices.h"
#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

template <bool NewAxis>
Value join_tensors(const Arguments& c) {
  const int axis = c.axis("dim", count_of(c.result_shape()));
  Values parts;
  for (const Value& part : c.tensors("tensors")) {
    if (part) {
      parts.push_back(cast(NewAxis ? unsqueeze(part, axis) : part, c.result_dtype()));
    }
  }
  return concat(parts, axis);
}

Value repeat(const Arguments& c) {
  const Shape& shape = c.result_shape();
  Value x = c.source();
  x = reshape(x, joined(Shape(shape.size() - x.shape().size(), 1), x.shape()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = repeat_axis(x, axis, shape[axis] / x.size(axis), /*each_element=*/false);
  }
  return x;
}

Value repeat_interleave(const Arguments& c) {
  const int64_t count = c.integer("repeats");
  const Value x = c.has("dim") ? c.source() : flatten(c.source(), 0, c.source().rank());
  return repeat_axis(x, wrap_axis(c.integer("dim", 0), x.rank()), count, /*each_element=*/true);
}

Value roll_axis(Value x, int axis, int64_t shift) {
  const int64_t extent = x.size(axis);
  const int64_t wrapped = (shift % extent + extent) % extent;
  return concat({slice(x, axis, extent - wrapped, wrapped), slice(x, axis, 0, extent - wrapped)},
                axis);
}

Value roll(const Arguments& c) {
  Value x = c.source();
  const Ints shifts = c.integers("shifts");
  const Ints axes = c.integers("dims");
  if (axes.empty()) {
    return reshape(roll_axis(flatten(x, 0, x.rank()), 0, shifts.at(0)), x.shape());
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    x = roll_axis(x, wrap_axis(axes[i], x.rank()), shifts.at(i));
  }
  return x;
}

Value flip_axes(const Arguments& c) {
  Value x = c.source();
  for (const int64_t axis : c.integers("dims")) {
    x = flip(x, wrap_axis(axis, x.rank()));
  }
  return x;
}

Value pad_from_inside(Value x, int axis, int64_t before, int64_t after, std::string_view mode) {
  const int64_t last = x.size(axis) - 1;
  if (mode == "reflect") {
    return concat({slice(x, axis, before, before, -1), x, slice(x, axis, last - 1, after, -1)},
                  axis);
  }
  if (mode == "circular") {
    return concat({slice(x, axis, last + 1 - before, before), x, slice(x, axis, 0, after)}, axis);
  }
  const auto edge = [&](int64_t position, int64_t count) {
    Shape shape = x.shape();
    shape[axis] = count;
    return broadcast(slice(x, axis, position, 1), shape);
  };
  return concat({edge(0, before), x, edge(last, after)}, axis);
}

/// The amounts come in pairs, from the last axis backwards.
Value padded(const Arguments& c, std::string_view mode) {
  const Ints amounts = c.integers(c.has("pad") ? "pad" : "padding");
  Value x = c.source();
  int axis = x.rank() - 1;
  for (size_t i = 0; i < amounts.size(); i += 2, --axis) {
    const int64_t before = amounts[i];
    const int64_t after = amounts.at(i + 1);
    if (mode == "constant") {
      x = pad_or_crop(x, axis, before, after, c.as("value", x.dtype(), 0));
    } else if (std::min(before, after) >= 0) {
      x = pad_from_inside(x, axis, before, after, mode);
    } else {
      c.refuse("negative amounts");
    }
  }
  return x;
}

template <Triangle Side>
Value keep_triangle(const Arguments& c) {
  return triangle(c.source(), Side, c.integer("diagonal"));
}

/// Splits the last three axes into five, and takes those in another order.
Value shuffled(const Arguments& c, const Shape& parts, const Ints& order) {
  const int first = c.source().rank() - 3;
  const Value split = reshape(c.source(), joined(extents(c.source().shape(), 0, first), parts));
  Ints axes = axis_range(0, first);
  for (const int64_t axis : order) {
    axes.push_back(first + axis);
  }
  return reshape(permute(split, axes), c.result_shape());
}

Value pixel_shuffle(const Arguments& c) {
  const Value x = c.source();
  const int64_t factor = c.integer("upscale_factor");
  return shuffled(c, {x.size(-3) / factor / factor, factor, factor, x.size(-2), x.size(-1)},
                  {0, 3, 1, 4, 2});
}

Value pixel_unshuffle(const Arguments& c) {
  const Value x = c.source();
  const int64_t factor = c.integer("downscale_factor");
  return shuffled(c, {x.size(-3), x.size(-2) / factor, factor, x.size(-1) / factor, factor},
                  {0, 2, 4, 1, 3});
}

}  // namespace

Rules layout_rules() {
  using C = const Arguments&;
  return {
      {"cat concat concatenate", join_tensors<false>},
      {"stack", join_tensors<true>},
      {"repeat tile", repeat},
      {"repeat_interleave", repeat_interleave},
      {"roll", roll},
      {"flip", flip_axes},
      {"pad", [](C c) { return padded(c, c.string("mode")); }},
      {"constant_pad_nd", [](C c) { return padded(c, "constant"); }},
      {"_pad_circular", [](C c) { return padded(c, "circular"); }},
      {"reflection_pad1d reflection_pad2d reflection_pad3d",
       [](C c) { return padded(c, "reflect"); }},
      {"replication_pad1d replication_pad2d replication_pad3d",
       [](C c) { return padded(c, "replicate"); }},
      {"tril", keep_triangle<Triangle::Lower>},
      {"triu", keep_triangle<Triangle::Upper>},
      {"pixel_shuffle", pixel_shuffle},
      {"pixel_unshuffle", pixel_unshuffle},
  };
}

}  // namespace loopfuse
