// Reads at positions that a tensor gives, and NumPy's indexing.

#include <algorithm>

#include "lower/composites.h"
#include "lower/positions.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value gather_elements(const Arguments& c) {
  const Value x = c.source();
  const Value index = c.tensor("index");
  const int axis = c.axis("dim", x.rank());
  if (c.flag("sparse_grad") || index.rank() != x.rank()) {
    c.refuse("a sparse gradient, or an index of another rank");
  }
  return gather(corner(x, index.shape(), axis), check_index(index, x.size(axis)), axis);
}

Value index_select(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const Value index = c.tensor("index");
  return take(x, axis, check_index(flatten(index, 0, index.rank()), x.size(axis)));
}

Value embedding(const Arguments& c) {
  if (c.flag("sparse") || c.flag("scale_grad_by_freq")) {
    c.refuse("`sparse` or `scale_grad_by_freq`");
  }
  const Value table = c.tensor("weight");
  const Value index = c.tensor("indices");
  const Value rows = take(table, 0, check_index(index, table.size(0)));
  const double padding = c.number("padding_idx");
  return padding < 0 ? rows
                     : where(equal(unsqueeze(index, index.rank()), padding), detach(rows), rows);
}

Value one_hot(const Arguments& c) {
  const int64_t classes = c.integer("num_classes");
  if (classes < 0) {
    c.refuse("a number of classes that depends on values");
  }
  const Value index = check_index(c.source(), classes);
  return cast(equal(unsqueeze(index, index.rank()), iota(c.graph(), classes)), DType::Int64);
}

/// NumPy's indexing by integer tensors, as one index into one axis that merges the indexed ones.
struct MergedIndex {
  MergedIndex(const Arguments& c, Value x) {
    const Values indices = c.tensors("indices");
    const std::vector<int> ids = c.tensor_ids("indices");
    Ints indexed;
    for (int i = 0; i < count_of(indices); ++i) {
      if (ids[i] < 0) {
        continue;
      }
      if (!indices[i] || indices[i].dtype() != DType::Int64) {
        c.refuse("an empty index, or a mask that makes a shape depend on values; use torch.where");
      }
      const Value position = wrapped_index(indices[i], x.size(i));
      index = index ? index * static_cast<double>(x.size(i)) + position : position;
      indexed.push_back(i);
    }
    // Indexed axes stay in place if they are neighbours, and otherwise move to the front.
    const int count = count_of(indexed);
    axis = indexed.back() - indexed.front() + 1 == count ? static_cast<int>(indexed.front()) : 0;
    order = axis_range(0, x.rank());
    std::erase_if(order, [&](int64_t i) { return std::ranges::count(indexed, i) > 0; });
    order.insert(order.begin() + axis, indexed.begin(), indexed.end());
    table = flatten(permute(x, order), axis, axis + count);
  }

  Ints order;
  int axis = 0;
  Value table;
  Value index;
};

Value index(const Arguments& c) {
  const MergedIndex merged(c, c.source());
  return take(merged.table, merged.axis, merged.index);
}

/// If the only index is a mask, and all that it selects gets the same values, that mask with axes
/// added so that it broadcasts to `x`.
Value sole_mask(const Arguments& c, Value x, Value values) {
  const Values indices = c.tensors("indices");
  const std::vector<int> ids = c.tensor_ids("indices");
  const auto is_given = [](int id) { return id >= 0; };
  const auto first = std::ranges::find_if(ids, is_given) - ids.begin();
  const Value mask = indices.at(first);
  if (std::ranges::count_if(ids, is_given) > 1 || !mask || mask.dtype() != DType::Bool) {
    return {};
  }
  const Shape trailing(x.rank() - first - mask.rank(), 1);
  return values.rank() <= count_of(trailing) ? reshape(mask, joined(mask.shape(), trailing))
                                             : Value();
}

Value index_put(const Arguments& c) {
  const Value x = c.source();
  const Value values = c.as("values", x.dtype());
  const bool adds = c.flag("accumulate");
  if (const Value mask = sole_mask(c, x, values)) {
    return where(mask, adds ? x + c["values"] : values, x);
  }
  const MergedIndex merged(c, x);
  const Shape selected = take(merged.table, merged.axis, merged.index).shape();
  const Value index = spread(merged.index, merged.table.shape(), merged.axis);
  const Value flat = reshape(broadcast(values, selected), index.shape());
  const Value table = put(merged.table, merged.axis, index, flat, adds);
  return unpermute(reshape(table, permute(x, merged.order).shape()), merged.order);
}

/// Takes PyTorch's very steps, which matters if the boundaries have a NaN or are not sorted.
Value bisect(Value boundaries, Value x, bool right) {
  const int axis = x.rank() - 1;
  const auto count = static_cast<double>(boundaries.size(-1));
  Value start = constant(x.graph(), 0, DType::Int64, x.shape());
  Value end = full_like(start, count);
  for (int64_t span = boundaries.size(-1); span > 0; span /= 2) {
    const Value middle = elementwise(Op::Div, {start + end, 2});
    const Value found = gather(boundaries, minimum(middle, count - 1), axis);
    const Value is_passed = ~(right ? found > x : found >= x) & (start < end);
    end = where(is_passed, end, middle);
    start = where(is_passed, middle + 1, start);
  }
  return start;
}

Value search_sorted(const Arguments& c) {
  constexpr int64_t kMostCompared = 32;  // comparing with all of so few is quicker than a search
  const Arguments::Name name = c.op() == "bucketize" ? "boundaries" : "sorted_sequence";
  const DType dtype = c.promoted({name, "self"});
  const Value boundaries = detach(c.as(name, dtype));
  const Value x = detach(c.as("self", dtype));
  if (c.has("sorter")) {
    c.refuse("a sorter");
  }
  const bool right = c.flag("right") || c.string("side") == "right";
  const int64_t count = boundaries.size(-1);
  if (count > kMostCompared && !is_sized(x.graph().extents(), count)) {
    const Value queries = boundaries.rank() > 1 ? x : unsqueeze(x, x.rank());
    const Shape table = joined(extents(queries.shape(), 0, queries.rank() - 1), {count});
    return reshape(bisect(broadcast(boundaries, table), queries, right), x.shape());
  }
  const Value rows = boundaries.rank() > 1 ? unsqueeze(boundaries, x.rank() - 1) : boundaries;
  const Value column = unsqueeze(x, x.rank());
  const Value is_passed = ~(right ? rows > column : rows >= column);  // NaN passes all
  return squeeze(sum(cast(is_passed, DType::Int64), {x.rank()}), x.rank());
}

Value store_in_history(const Arguments& c) {
  const Value history = c.source();
  const int axis = c.axis("dim", history.rank());
  if (history.op() != Op::State && history.op() != Op::Update) {
    c.refuse("a history that is cut off from its gradient");
  }
  const Value index = spread(c.tensor("index"), history.shape(), axis);
  const Value placed =
      scatter(c.tensor("source"), index, axis, history.size(axis), Combine::Assign);
  return update(history, placed, Combine::Assign);
}

Value along(Value mask, int axis, int rank) {
  Shape line(rank, 1);
  line[axis] = mask.elements();
  return reshape(mask, line);
}

/// Kernels compute the other entries too, so those get a number that harms few functions.
Value select(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const Value mask = along(c.tensor("mask"), axis, x.rank());
  return prefix(where(mask, x, 1), axis, c.integer("size"));
}

Value place(const Arguments& c) {
  const Value base = c.source();
  const int axis = c.axis("dim", base.rank());
  const Value mask = along(c.tensor("mask"), axis, base.rank());
  return where(mask, unprefix(c.tensor("source"), axis, base.size(axis)), base);
}

}  // namespace

Rules indexing_rules() {
  return {
      {"searchsorted bucketize", search_sorted},
      {"loopfuse::prefix",
       [](const Arguments& c) {
         return prefix(c.source(), c.axis("dim", c.source().rank()), c.integer("size"));
       }},
      {"loopfuse::unprefix",
       [](const Arguments& c) {
         return unprefix(c.source(), c.axis("dim", c.source().rank()), c.integer("size"));
       }},
      {"loopfuse::store", store_in_history},
      {"loopfuse::select", select},
      {"loopfuse::place", place},
      {"gather", gather_elements},
      {"index_select", index_select},
      {"embedding", embedding},
      {"one_hot", one_hot},
      {"index _unsafe_index", index},
      {"index_put _index_put_impl _unsafe_index_put", index_put},
  };
}

}  // namespace loopfuse
