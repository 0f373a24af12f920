#pragma once

#include <string>

#include "ir/text.h"

namespace loopfuse {

/// Collects indented source code.
class Writer {
 public:
  template <class... Arguments>
  void line(std::string_view pattern, const Arguments&... arguments) {
    if (!pattern.empty()) {
      source_.append(2 * depth_, ' ');
    }
    source_ += text(pattern, arguments...);
    source_ += '\n';
  }

  template <class... Arguments>
  void open(std::string_view pattern, const Arguments&... arguments) {
    line("{} {", text(pattern, arguments...));
    ++depth_;
  }

  void close(std::string_view suffix = "") {
    --depth_;
    line("}{}", suffix);
  }

  void close_to(size_t depth) {
    while (depth_ > depth) {
      close();
    }
  }

  [[nodiscard]] size_t depth() const { return depth_; }
  void paste(std::string_view verbatim) { source_ += verbatim; }
  std::string take() && { return std::move(source_); }

 private:
  std::string source_;
  size_t depth_ = 0;
};

/// The user's name with a number, reduced to characters that cannot change the code around it.
inline std::string identifier(std::string_view name, std::string_view tag, int number) {
  constexpr size_t kLongest = 32;
  std::string safe;
  for (const char c : name.substr(0, kLongest)) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (is_letter || (!safe.empty() && c >= '0' && c <= '9')) {
      safe += c;
    } else if (!safe.empty() && safe.back() != '_') {
      safe += '_';
    }
  }
  return text("{}{}{}{}", safe, safe.empty() || safe.back() == '_' ? "" : "_", tag, number);
}

}  // namespace loopfuse
