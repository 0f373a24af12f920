#include <doctest/doctest.h>

#include "../support/loops.h"
#include "passes/sink_slices.h"

namespace loopfuse::testing {
namespace {

/// The number of tanh nodes after the pass, when `use` is given one of width 64.
size_t count_after_sinking(const std::function<Value(Value gates)>& use) {
  const Loop loop = sink_slices(
      recurrence(2, 32, [&](Value x, Value h, Value) { return use(tanh(concat({x, h}, 1))); }));
  verify(loop, "sink_slices");
  return nodes_with(loop, Op::Tanh).size();
}

Value product_of_parts(Value gates, int64_t second_start) {
  return slice(gates, 1, 0, 32) * slice(gates, 1, second_start, 32);
}

TEST_CASE("arithmetic that is used in parts is done in parts") {
  CHECK(count_after_sinking([](Value gates) { return product_of_parts(gates, 32); }) == 2);
}

TEST_CASE("arithmetic is not repeated for parts that overlap") {
  CHECK(count_after_sinking([](Value gates) { return product_of_parts(gates, 16); }) == 1);
}

TEST_CASE("arithmetic that is also used whole stays whole") {
  const auto use = [](Value gates) { return product_of_parts(gates, 32) / sum(gates, {1}); };
  CHECK(count_after_sinking(use) == 1);
}

}  // namespace
}  // namespace loopfuse::testing
