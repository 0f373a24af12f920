#include "ir/text.h"

namespace loopfuse {

std::string substitute(std::string_view pattern, const std::vector<std::string>& arguments) {
  std::string result;
  size_t next = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view rest = pattern.substr(i);
    if (rest.starts_with("{}")) {
      result += arguments.at(next++);
      i += 1;
    } else if (rest.size() > 2 && rest[0] == '{' && rest[1] >= '0' && rest[1] <= '9' &&
               rest[2] == '}') {
      result += arguments.at(rest[1] - '0');
      i += 2;
    } else {
      result += rest[0];
    }
  }
  return result;
}

}  // namespace loopfuse
