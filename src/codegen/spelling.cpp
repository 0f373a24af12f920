#include "codegen/spelling.h"

#include <cmath>
#include <limits>
#include <sstream>

#include "ir/text.h"

namespace loopfuse {
namespace {

struct Extremes {
  std::string_view not_a_number;
  std::string_view infinity;
  std::string_view largest_index;
};

/// By dialect. NVRTC lacks GCC's built-ins.
constexpr Extremes kExtremes[] = {{"__builtin_nan(\"\")", "__builtin_inf()", "__LONG_LONG_MAX__"},
                                  {"lf::not_a_number()", "lf::infinity()", "lf::kLargestIndex"}};

}  // namespace

std::string_view c_type(DType dtype) {
  constexpr std::string_view kNames[] = {"lf::Bool", "lf::Index", "float", "double"};
  return kNames[static_cast<int>(dtype)];
}

std::string_view spelling(Combine combine) {
  constexpr std::string_view kNames[] = {"lf::Assign", "lf::Add", "lf::Max"};
  return kNames[static_cast<int>(combine)];
}

std::string literal(double number, DType dtype, Dialect dialect) {
  const Extremes& extremes = kExtremes[static_cast<int>(dialect)];
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  if (std::isnan(number)) {
    digits << extremes.not_a_number;
  } else if (std::isinf(number)) {
    digits << (number < 0 ? "-" : "")
           << (is_float(dtype) ? extremes.infinity : extremes.largest_index);
  } else if (is_float(dtype)) {
    digits << std::hexfloat << number;
  } else {
    digits << static_cast<int64_t>(number);
  }
  return text("({}){}", c_type(dtype), digits.str());
}

std::string identity(Combine combine, DType dtype, Dialect dialect) {
  return literal(combine == Combine::Max ? -std::numeric_limits<double>::infinity() : 0, dtype,
                 dialect);
}

}  // namespace loopfuse
