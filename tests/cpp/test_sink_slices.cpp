#include "harness.h"
#include "loops.h"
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

TEST(arithmetic_that_is_used_in_parts_is_done_in_parts) {
  CHECK(count_after_sinking([](Value gates) { return product_of_parts(gates, 32); }) == 2);
}

TEST(arithmetic_is_not_repeated_for_parts_that_overlap) {
  CHECK(count_after_sinking([](Value gates) { return product_of_parts(gates, 16); }) == 1);
}

TEST(arithmetic_that_is_also_used_whole_stays_whole) {
  const auto use = [](Value gates) { return product_of_parts(gates, 32) / sum(gates, {1}); };
  CHECK(count_after_sinking(use) == 1);
}

}  // namespace
}  // namespace loopfuse::testing
