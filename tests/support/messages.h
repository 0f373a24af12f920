#pragma once

#include <string>
#include <string_view>

namespace loopfuse::testing {

/// The message of the `Error` that `action` throws, or nothing if it returns.
template <class Error, class Action>
std::string thrown(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

inline bool mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace loopfuse::testing
