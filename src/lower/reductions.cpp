// Reductions and running totals. The recorded result shows whether the axes are kept.

#include <algorithm>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

using Reduction = Value (*)(Value, const Ints&);

Value shaped(const Arguments& c, Value x) { return reshape(x, c.result_shape()); }

template <Reduction Reduce>
Value reduced(const Arguments& c) {
  const Value x = c["self"];
  return shaped(c, Reduce(x, c.axes("dim", x.rank())));
}

/// The argument with its order kept or reversed, so that one `max` serves for minima too.
template <bool Largest>
Value ordered(Value x) {
  x = cast(x, std::max(x.dtype(), DType::Int64));
  return Largest ? x : -x;
}

/// Equal extremes share the gradient.
template <bool Largest>
Value extreme(const Arguments& c) {
  const Value x = c.source();
  const Value best = max(ordered<Largest>(x), c.axes("dim", x.rank()));
  return shaped(c, cast(ordered<Largest>(best), x.dtype()));
}

template <bool Largest>
Value arg_extreme(const Arguments& c) {
  const Value x = c.has("dim") ? c.source() : flatten(c.source(), 0, c.source().rank());
  return shaped(c, argmax(ordered<Largest>(x), wrap_axis(c.integer("dim", 0), x.rank())));
}

/// The whole gradient follows the index.
template <bool Largest>
Values extreme_and_index(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  const Value index = argmax(ordered<Largest>(x), axis);
  const Value value = cast(pick(ordered<true>(x), index, axis), x.dtype());
  return {shaped(c, value), shaped(c, index)};
}

/// `max` and `min` are three ops each.
template <bool Largest>
Values max_or_min(const Arguments& c) {
  if (c.has("other")) {
    return (*find_rule(Largest ? "maximum" : "minimum"))(c);
  }
  return c.has("dim") ? extreme_and_index<Largest>(c) : Values{extreme<Largest>(c)};
}

Value count_true(const Arguments& c, Value truth) {
  const bool no_axes = c.op() != "count_nonzero" && c.has("dim") && c.integers("dim").empty();
  return shaped(c, sum(cast(truth, DType::Int64), no_axes ? Ints{} : c.axes("dim", truth.rank())));
}

/// Doubles the span of each element's total, so the number of steps is logarithmic.
Value running(Op op, Value x, int axis) {
  const int64_t extent = x.size(axis);
  const double neutral = op == Op::Mul ? 1 : 0;
  for (int64_t shift = 1; shift < extent; shift *= 2) {
    x = elementwise(op, {x, pad(slice(x, axis, 0, extent - shift), axis, shift, 0, neutral)});
  }
  return x;
}

template <Op Combine>
Value cumulative(const Arguments& c) {
  const Value x = c["self"];
  return x.rank() == 0 ? x : running(Combine, x, c.axis("dim", x.rank()));
}

Value running_logsumexp(const Arguments& c) {
  Value x = c["self"];
  const int axis = c.axis("dim", x.rank());
  for (int64_t shift = 1; shift < x.size(axis); shift *= 2) {
    const int64_t rest = x.size(axis) - shift;
    const Value later = logaddexp(slice(x, axis, 0, rest), slice(x, axis, shift, rest));
    x = concat({slice(x, axis, 0, shift), later}, axis);
  }
  return x;
}

/// Of equal extremes the last counts, as does the last NaN.
template <bool Largest>
Values running_extreme(const Arguments& c) {
  const Value x = c.source();
  const int axis = c.axis("dim", x.rank());
  Value best = ordered<Largest>(detach(x));
  Value index = positions(c.graph(), x.shape(), axis);
  for (int64_t shift = 1; shift < x.size(axis); shift *= 2) {
    const auto earlier = [&](Value line) {
      return concat({slice(line, axis, 0, shift), slice(line, axis, 0, x.size(axis) - shift)},
                    axis);
    };
    const Value stays = (best >= earlier(best)) | is_nan(best);
    best = where(stays, best, earlier(best));
    index = where(stays, index, earlier(index));
  }
  return {gather(x, index, axis), index};
}

Value logsumexp(Value x, const Ints& axes) {
  const Value largest = max(detach(x), axes);
  const Value shift = where(equal(abs(largest), kInfinity), 0, largest);
  return log(sum(exp(x - shift), axes)) + shift;
}

Value variance(const Arguments& c) {
  const Value x = c["self"];
  const Ints axes = c.axes("dim", x.rank());
  const double correction = c.number("correction", c.number("unbiased", 1));
  // The count may stand for one that only a run knows, so the kernel has to do the bounding.
  const auto count = static_cast<double>(count_along(x, axes));
  const Value freedom = maximum(constant(c.graph(), count, x.dtype()) - correction, 0);
  const Value centred = x - mean(x, axes);
  return shaped(c, sum(centred * centred, axes) / freedom);
}

Value vector_norm(Value x, const Ints& axes, double order) {
  if (order == 2) {
    return norm_root(sum(x * x, axes));
  }
  if (order == 1) {
    return sum(abs(x), axes);
  }
  if (order == 0) {
    return sum(cast(~equal(x, 0), x.dtype()), axes);
  }
  if (order == kInfinity) {
    return max(abs(x), axes);
  }
  if (order == -kInfinity) {
    return -max(-abs(x), axes);
  }
  if (order < 0) {
    throw Unsupported("norms of negative order are not fused");
  }
  const auto power = [](Value base, double exponent) {
    const Value is_zero = equal(base, 0);
    return where(is_zero, 0, pow(where(is_zero, 1, base), exponent));
  };
  return power(sum(power(abs(x), order), axes), 1 / order);
}

Value norm(const Arguments& c) {
  const Value x = c["self"];
  return shaped(c, vector_norm(x, c.axes("dim", x.rank()), c.number("ord", c.number("p", 2))));
}

Value trace(const Arguments& c) {
  const Value x = c["self"];
  const Value on_diagonal =
      equal(positions(c.graph(), x.shape(), 0), positions(c.graph(), x.shape(), 1));
  return shaped(c, sum(where(on_diagonal, x, 0), {0, 1}));
}

}  // namespace

Rules reduction_rules() {
  using C = const Arguments&;
  return {
      {"sum", reduced<sum>},
      {"mean", reduced<mean>},
      {"prod", reduced<prod>},
      {"logsumexp special_logsumexp", reduced<logsumexp>},
      {"trace", trace},
      {"cumsum", cumulative<Op::Add>},
      {"cumprod", cumulative<Op::Mul>},
      {"logcumsumexp _logcumsumexp", running_logsumexp},
      {"cummax", running_extreme<true>},
      {"cummin", running_extreme<false>},

      {"amax", extreme<true>},
      {"amin", extreme<false>},
      {"aminmax", [](C c) { return Values{extreme<false>(c), extreme<true>(c)}; }},
      {"argmax", arg_extreme<true>},
      {"argmin", arg_extreme<false>},
      {"max", max_or_min<true>},
      {"min", max_or_min<false>},

      {"count_nonzero", [](C c) { return count_true(c, c.as("self", DType::Bool)); }},
      {"any _is_any_true", [](C c) { return count_true(c, c.as("self", DType::Bool)) > 0; }},
      {"all _is_all_true", [](C c) { return equal(count_true(c, ~c.as("self", DType::Bool)), 0); }},

      {"var", variance},
      {"std", [](C c) { return norm_root(variance(c)); }},
      {"var_mean", [](C c) { return Values{variance(c), reduced<mean>(c)}; }},
      {"std_mean", [](C c) { return Values{norm_root(variance(c)), reduced<mean>(c)}; }},
      {"linalg_vector_norm norm", norm},
  };
}

}  // namespace loopfuse
