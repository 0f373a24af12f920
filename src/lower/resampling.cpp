// `interpolate`, by the nearest element or linearly, one spatial axis after another.

#include <algorithm>
#include <cmath>

#include "lower/composites.h"
#include "lower/positions.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// How one axis is resized.
struct Resize {
  int axis;
  int64_t from;
  int64_t to;
  double step;  // between the results, in elements of the source
};

Value counting(const Arguments& c, int64_t count, DType dtype) {
  return cast(iota(c.graph(), count), dtype);
}

Value nearest(const Arguments& c, Value x, Resize resize) {
  const double offset = c.op().starts_with("_upsample_nearest_exact") ? 0.5 : 0;
  const auto step = static_cast<float>(resize.step);
  const int64_t repeats = resize.to / resize.from;
  const bool is_whole = repeats * resize.from == resize.to;
  bool only_repeats = is_whole;
  for (int64_t i = 0; i < resize.to; ++i) {
    const double place = static_cast<double>(i) + offset;
    const auto source = [&](float at) {
      return std::min(static_cast<int64_t>(at), resize.from - 1);
    };
    const int64_t in_single = source(static_cast<float>(place) * step);
    only_repeats = only_repeats && in_single == i / repeats;
    // PyTorch's kernels differ in their precision and in their shortcuts, which rarely shows.
    const bool misses_shortcut = is_whole && repeats <= 2 && !only_repeats;
    if (in_single != source(static_cast<float>(place * resize.step)) || misses_shortcut) {
      c.refuse("a scale at which rounding decides the nearest element");
    }
  }
  if (only_repeats) {
    return repeat_axis(x, resize.axis, repeats, /*each_element=*/true);
  }
  const Value places = floor((counting(c, resize.to, DType::Float32) + offset) * step);
  const auto last = static_cast<double>(resize.from - 1);
  return take(x, resize.axis, cast(minimum(places, last), DType::Int64));
}

Value linear_blend(const Arguments& c, Value x, Resize resize) {
  if (resize.from == resize.to) {
    return x;
  }
  const auto last = static_cast<double>(resize.from - 1);
  const Value count = counting(c, resize.to, x.dtype());
  const Value places = c.flag("align_corners")
                           ? count * (last / std::max(static_cast<double>(resize.to - 1), 1.0))
                           : maximum((count + 0.5) * resize.step - 0.5, 0);
  const Value below = minimum(floor(places), last);
  const auto at = [&](Value place) { return take(x, resize.axis, cast(place, DType::Int64)); };
  const Shape line = joined({resize.to}, Shape(x.rank() - resize.axis - 1, 1));
  const Value weight = reshape(minimum(places - below, 1), line);
  return at(below) * (1 - weight) + at(minimum(below + 1, last)) * weight;
}

template <Value (*AlongAxis)(const Arguments&, Value, Resize)>
Value resample(const Arguments& c) {
  Value x = c.source();
  if (!is_float(x.dtype()) || c.has("scale_factors")) {
    c.refuse("integers, or a list of scale factors");
  }
  constexpr std::string_view kScales[] = {"scales_w", "scales_h", "scales_d"};
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const int64_t to = c.result_shape()[axis];
    const double scale = c.number(x.rank() == 3 ? "scales" : kScales[x.rank() - 1 - axis], 0);
    const double ratio = static_cast<double>(x.size(axis)) / static_cast<double>(to);
    x = AlongAxis(c, x, {axis, x.size(axis), to, scale > 0 ? 1 / scale : ratio});
  }
  return x;
}

}  // namespace

Rules resampling_rules() {
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d", resample<nearest>},
      {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
       resample<nearest>},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d", resample<linear_blend>},
  };
}

}  // namespace loopfuse
