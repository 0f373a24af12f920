#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace loopfuse {

template <class T>
std::string to_text(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::to_string(value);
  } else {
    return std::string(value);
  }
}

/// Replaces each `{}` by the next argument, and each `{2}` by that one. Other braces are kept.
std::string substitute(std::string_view pattern, const std::vector<std::string>& arguments);

/// Stands in for std::format, which GCC 12 lacks.
template <class... Arguments>
std::string text(std::string_view pattern, const Arguments&... arguments) {
  return substitute(pattern, {to_text(arguments)...});
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  std::string_view before;
  for (const auto& item : items) {
    joined += before;
    joined += to_text(item);
    before = separator;
  }
  return joined;
}

}  // namespace loopfuse
