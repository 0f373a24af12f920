#include <doctest/doctest.h>

#include "../support/loops.h"
#include "passes/simplify.h"

namespace loopfuse::testing {
namespace {

TEST_CASE("simplify drops detach") {
  const Loop loop = recurrence(
      2, 3, [](Value x, Value h, Value weight) { return elman_step(x, detach(h), weight); });
  CHECK(print(simplify(loop)) == print(recurrence(2, 3, elman_step)));
}

TEST_CASE("simplify reads a slice from the one part that holds it") {
  const auto sliced_from = [](int64_t start) {
    return simplify(recurrence(
        2, 3, [=](Value x, Value h, Value) { return slice(concat({h, x}, 1), 1, start, 3); }));
  };
  const Loop within = sliced_from(3);
  CHECK(within.carries[0].next == within.inputs[0].node);
  CHECK(nodes_with(sliced_from(2), Op::Concat).size() == 1);
}

}  // namespace
}  // namespace loopfuse::testing
