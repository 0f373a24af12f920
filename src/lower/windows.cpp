// Convolution and pooling, over any number of trailing spatial axes.

#include <utility>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// How windows lie along one axis.
struct Sweep {
  int64_t size = 1;
  int64_t step = 1;
  int64_t dilation = 1;
  int64_t before = 0;  // padding; what is needed after follows from `count`
  int64_t count = 1;

  [[nodiscard]] int64_t reach() const { return dilation * (size - 1); }
};

using Sweeps = std::vector<Sweep>;

/// One setting stands for every axis.
int64_t setting(const Arguments& c, Arguments::Name name, int axis, int64_t otherwise) {
  const Ints values = c.integers(name);
  return values.empty() ? otherwise : values.at(values.size() == 1 ? 0 : axis);
}

Shape spatial_shape(const Shape& shape, int axes) {
  return extents(shape, count_of(shape) - axes, count_of(shape));
}

/// From (..., spatial axes) to (..., axes of a window, spatial axes of the result).
Value windows_of(Value x, const Sweeps& sweeps, double fill) {
  const int first = x.rank() - count_of(sweeps);
  for (int i = 0; i < count_of(sweeps); ++i) {
    const Sweep& sweep = sweeps[i];
    const int64_t needed = (sweep.count - 1) * sweep.step + sweep.reach() + 1;
    x = pad_or_crop(x, first + i, sweep.before, needed - sweep.before - x.size(first + i), fill);
  }
  Ints within;
  Ints between;
  for (const Sweep& sweep : sweeps) {
    const int axis = first + 2 * count_of(within);
    const bool takes_each_once = sweep.size == 1 && sweep.step == 1;
    x = takes_each_once ? unsqueeze(x, axis)
                        : window(x, axis, sweep.size, sweep.step, sweep.dilation);
    within.push_back(axis);
    between.push_back(axis + 1);
  }
  return permute(x, joined(joined(axis_range(0, first), within), between));
}

/// As `windows_of`, with one axis for the position within a window.
Value patches(Value x, const Sweeps& sweeps, double fill) {
  const int first = x.rank() - count_of(sweeps);
  return flatten(windows_of(x, sweeps, fill), first, first + count_of(sweeps));
}

/// One product per sample and group, with the weight on the left so that pixels stay contiguous.
Value correlate(Value x, Value weight, const Sweeps& sweeps, int64_t groups) {
  constexpr int64_t kFewOutputs = 4;  // so few reuse a window too little for a product to pay
  const int64_t samples = x.size(0);
  const int64_t outputs = weight.size(0) / groups;
  const Shape filter = extents(weight.shape(), 1, weight.rank());
  const Value windows = windows_of(x, sweeps, 0);
  const Shape spatial = spatial_shape(windows.shape(), count_of(sweeps));
  const Shape result = joined({samples, weight.size(0)}, spatial);
  if (outputs <= kFewOutputs) {
    const Shape taps = joined(joined({groups, outputs}, filter), Shape(spatial.size(), 1));
    const Value terms = reshape(windows, joined(joined({samples, groups, 1}, filter), spatial)) *
                        reshape(weight, taps);
    return reshape(sum(terms, axis_range(3, 3 + count_of(filter))), result);
  }
  const int64_t depth = element_count(filter);
  const Value columns = reshape(windows, {samples * groups, depth, element_count(spatial)});
  const Value filters =
      broadcast(reshape(weight, {groups, outputs, depth}), {samples, groups, outputs, depth});
  return reshape(matmul(flatten(filters, 0, 2), columns), result);
}

/// The transpose is a plain convolution of the spread-out input with the mirrored filters.
Value correlate_transposed(Value x, Value weight, Sweeps sweeps, int64_t groups) {
  for (int axis = 2; axis < x.rank(); ++axis) {
    Sweep& sweep = sweeps[axis - 2];
    x = flatten(pad(unsqueeze(x, axis + 1), axis + 1, 0, sweep.step - 1), axis, axis + 2);
    weight = flip(weight, axis);
    sweep.before = sweep.reach() - sweep.before;
    sweep.step = 1;
  }
  const Shape grouped =
      joined({groups, weight.size(0) / groups}, extents(weight.shape(), 1, weight.rank()));
  return correlate(x, flatten(transpose(reshape(weight, grouped), 1, 2), 0, 2), sweeps, groups);
}

Value convolution(const Arguments& c) {
  const Value weight = c["weight"];
  const int axes = weight.rank() - 2;
  const Shape counts = spatial_shape(c.result_shape(), axes);
  const std::string padding = c.string("padding");
  Sweeps sweeps;
  for (int i = 0; i < axes; ++i) {
    Sweep sweep{.size = weight.size(2 + i),
                .step = setting(c, "stride", i, 1),
                .dilation = setting(c, "dilation", i, 1),
                .before = padding.empty() ? setting(c, "padding", i, 0) : 0,
                .count = counts[i]};
    if (padding == "same") {
      sweep.before = sweep.reach() / 2;
    }
    sweeps.push_back(sweep);
  }
  const bool is_batch = c["input"].rank() == weight.rank();
  const Value x = is_batch ? c["input"] : unsqueeze(c["input"], 0);
  const bool transposed = c.flag("transposed") || c.op().starts_with("conv_transpose");
  const Value sums = transposed ? correlate_transposed(x, weight, sweeps, c.integer("groups"))
                                : correlate(x, weight, sweeps, c.integer("groups"));
  const Value result = plus(sums, per_channel(c["bias"], x.rank()));
  return is_batch ? result : squeeze(result, 0);
}

/// `torch.nn.functional.unfold`.
Value image_to_columns(const Arguments& c) {
  const Value x = c.source();
  Sweeps sweeps;
  for (int i = 0; i < 2; ++i) {
    Sweep sweep{.size = setting(c, "kernel_size", i, 1),
                .step = setting(c, "stride", i, 1),
                .dilation = setting(c, "dilation", i, 1),
                .before = setting(c, "padding", i, 0)};
    sweep.count = (x.size(i - 2) + 2 * sweep.before - sweep.reach() - 1) / sweep.step + 1;
    sweeps.push_back(sweep);
  }
  return reshape(windows_of(x, sweeps, 0), c.result_shape());
}

/// Only the op's name says how many axes it pools, as in `max_pool2d_with_indices`.
int pooled_axes(const Arguments& c) { return c.op().at(c.op().find_first_of("123")) - '0'; }

Sweeps pooling_sweeps(const Arguments& c) {
  const int axes = pooled_axes(c);
  const Shape inputs = spatial_shape(c.source().shape(), axes);
  const Shape counts = spatial_shape(c.result_shape(), axes);
  Sweeps sweeps;
  for (int i = 0; i < axes; ++i) {
    if (c.has("output_size") && inputs[i] % counts[i] != 0) {
      c.refuse("an output size that does not divide the input's");
    }
    const int64_t size = setting(c, "kernel_size", i, inputs[i] / counts[i]);
    sweeps.push_back({.size = size,
                      .step = setting(c, "stride", i, size),
                      .dilation = setting(c, "dilation", i, 1),
                      .before = setting(c, "padding", i, 0),
                      .count = counts[i]});
  }
  return sweeps;
}

Values max_pool(const Arguments& c) {
  const Value x = c["self"];
  if (!is_float(x.dtype())) {
    c.refuse("integers");
  }
  const Sweeps sweeps = pooling_sweeps(c);
  const int axis = x.rank() - count_of(sweeps);
  const Shape spatial = spatial_shape(x.shape(), count_of(sweeps));
  const Value windows = patches(x, sweeps, -kInfinity);
  const Value places =
      patches(reshape(iota(c.graph(), element_count(spatial)), spatial), sweeps, -1);
  // Padding must lose even to an input of -inf, so it is left out of the contest.
  const Value scores = detach(windows);
  const Value wins = (equal(scores, max(scores, {axis})) | is_nan(scores)) & (places >= 0);
  const Value winner =
      -max(-where(wins, places, static_cast<double>(element_count(spatial))), {axis});
  const Value largest = sum(where(equal(places, winner), windows, 0), {axis});
  return {squeeze(largest, axis), squeeze(winner, axis)};
}

/// The number of elements that each window averages. Padding beyond what was asked for, which
/// `ceil_mode` may add, never counts.
Value window_sizes(const Arguments& c, Value x, Sweeps sweeps) {
  Shape counted = spatial_shape(x.shape(), count_of(sweeps));
  int64_t full = 1;
  bool all_full = true;
  for (int i = 0; i < count_of(sweeps); ++i) {
    Sweep& sweep = sweeps[i];
    if (c.flag("count_include_pad")) {
      counted[i] += 2 * std::exchange(sweep.before, 0);
    }
    full *= sweep.size;
    all_full =
        all_full && sweep.before == 0 && (sweep.count - 1) * sweep.step + sweep.size <= counted[i];
  }
  if (all_full || c.has("divisor_override")) {
    return constant(c.graph(), c.number("divisor_override", static_cast<double>(full)), x.dtype());
  }
  return squeeze(sum(patches(constant(c.graph(), 1, x.dtype(), counted), sweeps, 0), {0}), 0);
}

Value average_pool(const Arguments& c) {
  const Value x = c["self"];
  const Sweeps sweeps = pooling_sweeps(c);
  const int axis = x.rank() - count_of(sweeps);
  return squeeze(sum(patches(x, sweeps, 0), {axis}), axis) / window_sizes(c, x, sweeps);
}

}  // namespace

Rules window_rules() {
  return {
      {"convolution _convolution conv1d conv2d conv3d", convolution},
      {"conv_transpose1d conv_transpose2d conv_transpose3d", convolution},
      {"im2col", image_to_columns},
      {"max_pool1d max_pool2d max_pool3d", max_pool},
      {"max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", max_pool},
      {"adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", max_pool},
      {"avg_pool1d avg_pool2d avg_pool3d", average_pool},
      {"adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", average_pool},
      {"_adaptive_avg_pool2d _adaptive_avg_pool3d", average_pool},
  };
}

}  // namespace loopfuse
