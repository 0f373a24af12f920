// Normalization layers.

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// One division per group, rather than one per element.
Value unit_rms(Value x, const Ints& axes, Value epsilon) {
  return x * (1 / sqrt(mean(x * x, axes) + epsilon));
}

Value standardized(Value x, const Ints& axes, Value epsilon) {
  return unit_rms(x - mean(x, axes), axes, epsilon);
}

Ints normalized_axes(const Arguments& c, Value x) {
  return axis_range(x.rank() - count_of(c.integers("normalized_shape")), x.rank());
}

Value scaled_per_channel(const Arguments& c, Value x) {
  return plus(times(x, per_channel(c["weight"], x.rank())), per_channel(c["bias"], x.rank()));
}

Value layer_norm(const Arguments& c) {
  const Value x = c["input"];
  const Value unit = standardized(x, normalized_axes(c, x), c["eps"]);
  return plus(times(unit, c["weight"]), c["bias"]);
}

Value rms_norm(const Arguments& c) {
  const Value x = c["input"];
  const double epsilon = x.dtype() == DType::Float32 ? std::numeric_limits<float>::epsilon()
                                                     : std::numeric_limits<double>::epsilon();
  return times(unit_rms(x, normalized_axes(c, x), c.as("eps", x.dtype(), epsilon)), c["weight"]);
}

Value group_norm(const Arguments& c) {
  const Value x = c["input"];
  const int64_t groups = c.integer(c.has("group") ? "group" : "num_groups");
  const Value grouped = reshape(x, {x.size(0), groups, x.elements() / x.size(0) / groups});
  return scaled_per_channel(c, reshape(standardized(grouped, {2}, c["eps"]), x.shape()));
}

Value batch_norm(const Arguments& c) {
  const Value x = c["input"];
  const Value epsilon = c[c.has("epsilon") ? "epsilon" : "eps"];
  const bool tracks = c.has("running_mean") || c.has("running_var");
  if (c.flag("training") || c.flag("use_input_stats")) {
    if (tracks) {
      c.refuse("running statistics in training mode");
    }
    const Ints axes = joined(c.op() == "instance_norm" ? Ints{} : Ints{0}, axis_range(2, x.rank()));
    return scaled_per_channel(c, standardized(x, axes, epsilon));
  }
  const Value centre = per_channel(detach(c["running_mean"]), x.rank());
  const Value scale = per_channel(1 / sqrt(detach(c["running_var"]) + epsilon), x.rank());
  return scaled_per_channel(c, (x - centre) * scale);
}

Value weight_norm(const Arguments& c) {
  const Value direction = c["v"];
  Ints axes = axis_range(0, direction.rank());
  std::erase(axes, c.axis("dim", direction.rank()));
  return direction * (c["g"] / sqrt(sum(direction * direction, axes)));
}

}  // namespace

Rules norm_rules() {
  return {
      {"layer_norm native_layer_norm", layer_norm},
      {"rms_norm _fused_rms_norm", rms_norm},
      {"group_norm native_group_norm", group_norm},
      {"batch_norm native_batch_norm cudnn_batch_norm instance_norm", batch_norm},
      {"_native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update",
       batch_norm},
      {"_weight_norm_interface", weight_norm},
  };
}

}  // namespace loopfuse
