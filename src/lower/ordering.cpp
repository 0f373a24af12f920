// Sorting and selection. The gradient of each value follows its index.

#include "ir/matrices.h"
#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// The first `count` positions along `axis`, in order.
Value ranking(const Arguments& c, Value x, int axis, int64_t count, lf::Ordering ordering,
              bool is_descending) {
  constexpr int64_t kMostKeys = 1 << 14;  // a GPU compares all pairs; PyTorch should win from here
  if (x.size(axis) > kMostKeys) {
    c.refuse("tens of thousands of elements");
  }
  const int last = x.rank() - 1;
  const Value keys = transpose(cast(detach(x), std::max(x.dtype(), DType::Int64)), axis, last);
  const Value lines = reshape(keys, {keys.elements() / keys.size(last), 1, keys.size(last)});
  const Value positions = order(lines, count, ordering, is_descending);
  return transpose(reshape(positions, joined(extents(keys.shape(), 0, last), {count})), axis, last);
}

Values sort(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const lf::Ordering ties = c.flag("stable") ? lf::Ordering::Stable : lf::Ordering::Unstable;
  const Value index = ranking(c, x, axis, x.size(axis), ties, c.flag("descending"));
  return {gather(x, index, axis), index};
}

Values top_k(const Arguments& c) {
  constexpr int64_t kFewestForHeap = 64;  // from here on, the first of equal maxima wins in PyTorch
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const int64_t count = c.integer("k");
  const bool is_argmax = count == 1 && c.flag("largest") && x.size(axis) >= kFewestForHeap;
  const lf::Ordering ties = c.flag("sorted") ? lf::Ordering::TopK : lf::Ordering::UnsortedTopK;
  const Value index =
      is_argmax ? argmax(x, axis) : ranking(c, x, axis, count, ties, c.flag("largest"));
  return {gather(x, index, axis), index};
}

/// Of the lower middle element, or of the first NaN.
Value median_index(const Arguments& c, Value x, int axis) {
  const int64_t middle = (x.size(axis) - 1) / 2;
  const Value sorted = ranking(c, x, axis, middle + 1, lf::Ordering::Stable, false);
  const Value has_nan = is_nan(max(detach(x), {axis}));
  return where(has_nan, argmax(x, axis), slice(sorted, axis, middle, 1));
}

/// Equal elements share the gradient.
Value median_of_all(const Arguments& c) {
  const Value x = flatten(c.source(), 0, c.source().rank());
  const Value median = gather(x, median_index(c, x, 0), 0);
  const Value shares = cast(equal(x, median) | is_nan(x), x.dtype());
  const auto rule = [&](Value gradient) { return Values{gradient / sum(shares, {0}) * shares}; };
  return reshape(with_gradient(median, {x}, rule), {});
}

Values median(const Arguments& c) {
  if (!c.has("dim")) {
    return {median_of_all(c)};
  }
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const Value index = median_index(c, x, axis);
  return {reshape(gather(x, index, axis), c.result_shape()), reshape(index, c.result_shape())};
}

}  // namespace

Rules ordering_rules() {
  return {
      {"sort", sort},
      {"argsort", [](const Arguments& c) { return sort(c)[1]; }},
      {"topk", top_k},
      {"median", median},
  };
}

}  // namespace loopfuse
