// The ops whose rules for real tensors do not hold for complex ones.

#include <cmath>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value magnitude(Value z) { return hypot(real_part(z), imaginary_part(z)); }
Value angle(Value z) { return elementwise(Op::Atan2, {imaginary_part(z), real_part(z)}); }
Value conjugate(Value z) { return make_complex(real_part(z), -imaginary_part(z)); }
Value polar(Value radius, Value turn) {
  return make_complex(radius * cos(turn), radius * sin(turn));
}

Value direction(const Arguments& c) {
  const Value z = c.source();
  const Value is_zero = equal(magnitude(z), 0);
  const Value length = where(is_zero, 1, magnitude(z));
  return where(is_zero, 0, make_complex(real_part(z) / length, imaginary_part(z) / length));
}

/// PyTorch takes the gradient of the radius through the result's direction, which is lost at zero
/// and turned round below it.
Value from_polar(const Arguments& c) {
  const Value radius = c.tensor("abs");
  const Value turned = detach(radius) + (abs(radius) - detach(abs(radius)));
  return polar(where(radius > 0, radius, with_tangent_of(turned, radius)), c.tensor("angle"));
}

Value whole_power(const Arguments& c) {
  const Value exponent = c["exponent"];
  const double n = exponent.node().number;
  if (exponent.op() != Op::Constant || exponent.rank() > 0 || n != std::floor(n) || n < -2 ||
      n > 4) {
    c.refuse("complex numbers, unless the exponent is a small whole number");
  }
  return (*find_rule("pow"))(c)[0];
}

Value as_real(const Arguments& c) {
  const Value z = c.source();
  return concat({unsqueeze(real_part(z), z.rank()), unsqueeze(imaginary_part(z), z.rank())},
                z.rank());
}

Value as_complex(const Arguments& c) {
  const int last = c.source().rank() - 1;
  const auto part = [&](int which) { return squeeze(slice(c.source(), last, which, 1), last); };
  return make_complex(part(0), part(1));
}

Value conjugated_dot(const Arguments& c) {
  return reshape(sum(conjugate(c["self"]) * c["other"], {0}), {});
}

Value norm(const Arguments& c) {
  const Value length = cast(magnitude(c.source()), c.result_dtype());
  return (*find_rule("norm"))(c.applied_to(length))[0];
}

}  // namespace

Rules complex_rules() {
  using C = const Arguments&;
  constexpr Sharing kView = Sharing::View;
  return {
      {"complex", [](C c) { return make_complex(c.tensor("real"), c.tensor("imag")); }},
      {"polar", from_polar},
      {"real", [](C c) { return real_part(c.source()); }, kView},
      {"imag", [](C c) { return imaginary_part(c.source()); }, kView},
      {"view_as_real", as_real, kView},
      {"view_as_complex", as_complex, kView},
      {"conj _conj", [](C c) { return conjugate(c.source()); }, kView},
      {"conj_physical _conj_physical", [](C c) { return conjugate(c.source()); }},

      {"abs absolute", [](C c) { return magnitude(c.source()); }},
      {"angle", [](C c) { return angle(c.source()); }},
      {"sgn", direction},
      {"exp", [](C c) { return polar(exp(real_part(c["self"])), imaginary_part(c["self"])); }},
      {"log", [](C c) { return make_complex(log(magnitude(c["self"])), angle(c["self"])); }},
      {"pow", whole_power},
      {"vdot", conjugated_dot},
      {"linalg_vector_norm", norm},
  };
}

}  // namespace loopfuse
