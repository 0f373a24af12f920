#pragma once

#include <source_location>
#include <string>
#include <string_view>

namespace loopfuse::testing {

bool add_test(std::string_view name, void (*body)());

/// Ends the running test unless the condition holds.
void check(bool holds, std::string_view condition,
           std::source_location where = std::source_location::current());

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

#define TEST(name)                                                                 \
  void name();                                                                     \
  const bool name##_is_registered = ::loopfuse::testing::add_test(#name, &(name)); \
  void name()

#define CHECK(...) ::loopfuse::testing::check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__)
