// Runs every test, or those whose names contain the argument.

#include "harness.h"

#include <iostream>
#include <stdexcept>
#include <utility>
#include <vector>

#include "ir/text.h"

namespace loopfuse::testing {
namespace {

auto& registry() {
  static std::vector<std::pair<std::string_view, void (*)()>> tests;
  return tests;
}

bool run_tests(std::string_view filter) {
  int passed = 0;
  int failed = 0;
  for (const auto& [name, body] : registry()) {
    if (!mentions(name, filter)) {
      continue;
    }
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      ++failed;
      std::cout << text("FAILED {}\n  {}\n", name, error.what());
    }
  }
  std::cout << text("{} passed, {} failed\n", passed, failed);
  return passed > 0 && failed == 0;
}

}  // namespace

bool add_test(std::string_view name, void (*body)()) {
  registry().emplace_back(name, body);
  return true;
}

void check(bool holds, std::string_view condition, std::source_location where) {
  if (!holds) {
    throw std::runtime_error(text("{}:{}: {}", where.file_name(), where.line(), condition));
  }
}

}  // namespace loopfuse::testing

int main(int argc, char** argv) {
  return loopfuse::testing::run_tests(argc > 1 ? argv[1] : "") ? 0 : 1;
}
