// Ops that read no more of a tensor than its type, which the recorded result already shows.

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value filled(const Arguments& c, double number) {
  return constant(c.graph(), number, c.result_dtype(), c.result_shape());
}

Value filled_with(const Arguments& c, Arguments::Name name) {
  return broadcast(c.as(name, c.result_dtype()), c.result_shape());
}

Value eye(const Arguments& c) {
  const Shape& shape = c.result_shape();
  return cast(equal(positions(c.graph(), shape, 0), positions(c.graph(), shape, 1)),
              c.result_dtype());
}

Value arange(const Arguments& c) {
  const DType dtype = is_float(c.result_dtype()) ? DType::Float64 : DType::Int64;
  const Value count = cast(iota(c.graph(), c.result_shape().at(0)), dtype);
  const Value offset = count * c.as("step", dtype, 1);
  const Value start = c.as("start", dtype, 0);
  return cast(is_number(start, 0) ? offset : offset + start, c.result_dtype());
}

/// Each half counts from its own end, so that both ends are exact.
Value linspace(const Arguments& c) {
  const int64_t count = c.result_shape().at(0);
  if (!is_float(c.result_dtype())) {
    c.refuse("integers");
  }
  if (count == 1) {
    return filled_with(c, "start");
  }
  const auto last = static_cast<double>(count - 1);
  const Value position = cast(iota(c.graph(), count), c.result_dtype());
  const Value step = (c["end"] - c["start"]) / last;
  return detach(where(position < last / 2, c["start"] + step * position,
                      c["end"] - step * (last - position)));
}

}  // namespace

Rules factory_rules() {
  using C = const Arguments&;
  return {
      {"zeros zeros_like new_zeros zero", [](C c) { return filled(c, 0); }},
      {"_efficientzerotensor _new_zeros_with_same_feature_meta", [](C c) { return filled(c, 0); }},
      {"empty empty_like new_empty empty_strided new_empty_strided",
       [](C c) { return filled(c, 0); }},
      {"ones ones_like new_ones", [](C c) { return filled(c, 1); }},
      {"full full_like new_full", [](C c) { return filled_with(c, "fill_value"); }},
      {"fill", [](C c) { return filled_with(c, "value"); }},
      {"scalar_tensor", [](C c) { return filled_with(c, "s"); }},
      {"eye", eye},
      {"arange", arange},
      {"linspace", linspace},
  };
}

}  // namespace loopfuse
