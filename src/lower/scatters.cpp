// Writes and reductions at positions that a tensor gives along one axis.

#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/positions.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// Values on their way to a checked index of the same shape, which covers `base` off the axis.
struct Placing {
  [[nodiscard]] Value combined(Value terms, Combine combine) const {
    return scatter(terms, index, axis, base.size(axis), combine);
  }
  [[nodiscard]] Value count(Value holds) const {
    return combined(cast(holds, base.dtype()), Combine::Add);
  }
  /// For each value, the element of `x` at its destination.
  [[nodiscard]] Value at_destination(Value x) const { return gather(x, index, axis); }

  Value base;
  Value index;
  Value values;
  int axis;
};

/// Equal extremes share the gradient. PyTorch counts the base among them even if it is left out,
/// but not in forward mode.
Value placed_extreme(const Placing& p, Value is_kept, bool is_largest) {
  const auto ordered = [&](Value x) { return is_largest ? x : -x; };
  const Value best = p.combined(ordered(p.values), Combine::Max);
  const Value result = ordered(where(is_kept, maximum(ordered(p.base), best), best));
  const auto shared_with = [&](Value is_counted) {
    return with_gradient(result, {p.base, p.values}, [&](Value gradient) {
      const Value base_wins = cast(is_counted, result.dtype());
      const Value wins = cast(equal(p.values, p.at_destination(result)), result.dtype());
      const Value share = gradient / (base_wins + p.count(wins));
      return Values{where(is_kept, base_wins * share, 0), wins * p.at_destination(share)};
    });
  };
  const Value is_level = equal(p.base, result);
  return with_tangent_of(shared_with(is_level), shared_with(is_level & is_kept));
}

/// The gradient of a factor is the product of the others, which needs care where one is zero.
Value placed_product(const Placing& p, Value is_kept) {
  const Value base = where(is_kept, p.base, 1);
  const Value of_values = p.combined(p.values, Combine::Multiply);
  return with_gradient(base * of_values, {base, p.values}, [&](Value gradient) {
    const Value is_zero = equal(p.values, 0);
    const Value nonzero = where(is_zero, 1, p.values);
    const Value other_zeros = p.at_destination(p.count(is_zero)) - cast(is_zero, base.dtype());
    const Value scaled = gradient * base * p.combined(nonzero, Combine::Multiply);
    return Values{gradient * of_values,
                  where(other_zeros > 0, 0, p.at_destination(scaled) / nonzero)};
  });
}

/// scatter_reduce and index_reduce.
Value placed_reduction(const Arguments& c, const Placing& p) {
  if (!is_float(p.base.dtype())) {
    c.refuse("integers");
  }
  const std::string reduce = c.string("reduce");
  const Value hits = p.count(full_like(p.values, 1));
  const bool includes_base = c.integer("include_self", 1) != 0;
  const Value is_kept =
      includes_base ? constant(c.graph(), 1, DType::Bool, hits.shape()) : equal(hits, 0);
  if (reduce == "amax" || reduce == "amin") {
    return placed_extreme(p, is_kept, reduce == "amax");
  }
  if (reduce == "prod" || reduce == "multiply") {
    return placed_product(p, is_kept);
  }
  if (reduce != "sum" && reduce != "mean") {
    c.refuse("this reduction");
  }
  const Value total = where(is_kept, p.base, 0) + p.combined(p.values, Combine::Add);
  return reduce == "sum" ? total : total / (hits + cast(is_kept, hits.dtype()));
}

/// `x`, with `part` in the place of its leading corner.
Value with_corner(Value x, Value part, int axis = 0) {
  if (axis == x.rank()) {
    return part;
  }
  if (x.size(axis) == part.size(axis)) {
    return with_corner(x, part, axis + 1);
  }
  const Value leading = with_corner(slice(x, axis, 0, part.size(axis)), part, axis + 1);
  return replace_slice(x, leading, axis, 0, 1);
}

Value scatter_elements(const Arguments& c) {
  const Value x = c.source();
  const Value index = c.tensor("index");
  const int axis = c.axis("dim", x.rank());
  if (index.rank() != x.rank()) {
    c.refuse("an index of another rank");
  }
  const Placing p{.base = corner(x, index.shape(), axis),
                  .index = check_index(index, x.size(axis)),
                  .values = c.has("src") ? corner(c.tensor("src"), index.shape())
                                         : broadcast(c.as("value", x.dtype()), index.shape()),
                  .axis = axis};
  const std::string reduce = c.op() == "scatter_add" ? "add" : c.string("reduce");
  if (reduce.empty() || reduce == "add") {
    return with_corner(x, put(p.base, axis, p.index, p.values, reduce == "add"));
  }
  if (is_complex(x.dtype())) {
    c.refuse("complex numbers");
  }
  return with_corner(x, placed_reduction(c, p));
}

Value index_reduce(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const Value index = spread(check_index(c.tensor("index"), x.size(axis)), x.shape(), axis);
  return placed_reduction(c, {x, index, c.tensor("source"), axis});
}

/// index_add, index_copy and index_fill.
Value put_slices(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const bool fills = c.has("value");
  const Value checked = (fills ? wrapped_index : check_index)(c.tensor("index"), x.size(axis));
  const Value index = spread(checked, x.shape(), axis);
  const Value values = c.as(fills ? "value" : "source", x.dtype());
  if (fills && values.op() != Op::Constant) {
    // Not `put`: a repeated index would count the value's gradient twice.
    const Value blank = constant(c.graph(), 0, DType::Int64, x.shape());
    return where(put(blank, axis, index, full_like(index, 1), /*add=*/true) > 0, values, x);
  }
  const bool adds = c.has("alpha");
  return put(x, axis, index, broadcast(adds ? values * c["alpha"] : values, index.shape()), adds);
}

}  // namespace

Rules scatter_rules() {
  return {
      {"scatter scatter_add scatter_reduce", scatter_elements},
      {"index_add index_copy index_fill", put_slices},
      {"index_reduce", index_reduce},
  };
}

}  // namespace loopfuse
