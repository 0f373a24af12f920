#include <doctest/doctest.h>

#include "../support/loops.h"
#include "autodiff/backward.h"
#include "autodiff/reach.h"

namespace loopfuse::testing {
namespace {

Backward backward_of(const Loop& loop, const PortSet& wanted) {
  Backward backward = differentiate(loop, wanted, every_output(loop), choose_tape(loop, wanted));
  verify(backward.loop, "differentiate");
  return backward;
}

TEST_CASE("an lstm saves no more than its gates and states") {
  const Loop loop = lstm(4, 8);
  int64_t saved = 0;
  for (const Id id : choose_tape(loop, every_input(loop))) {
    CHECK(loop.graph[id].level == Level::Step);
    CHECK(loop.graph[id].op != Op::Input);
    saved += loop.graph[id].elements();
  }
  CHECK(saved == (4 + 2) * loop.graph[loop.carries[0].state].elements());
}

TEST_CASE("a linear recurrence needs a tape only for its weight") {
  const Loop loop = recurrence(2, 3, [](Value x, Value h, Value w) { return x + matmul(h, w); });
  CHECK(choose_tape(loop, {true, true, false}).empty());
  CHECK(choose_tape(loop, {false, false, true}) == std::vector{loop.carries[0].state});
}

TEST_CASE("each gradient has the shape and level of its input") {
  const Loop loop = lstm(4, 8);
  const Backward backward = backward_of(loop, every_input(loop));
  CHECK(backward.differentiated == std::vector{0, 1, 2, 3, 4, 5});
  for (int i = 0; i < count_of(loop.inputs); ++i) {
    const Port& gradient = backward.loop.outputs[i];
    CHECK(gradient.level == loop.inputs[i].level);
    CHECK(backward.loop.graph[gradient.node].shape == loop.graph[loop.inputs[i].node].shape);
  }
}

TEST_CASE("the backward repeats no forward product") {
  const Loop loop = lstm(4, 8);
  CHECK(nodes_with(backward_of(loop, every_input(loop)).loop, Op::Matmul).size() == 4);
}

TEST_CASE("unwanted gradients are not computed") {
  const Backward backward = backward_of(recurrence(2, 3, elman_step), {true, false, false});
  CHECK(backward.differentiated == std::vector{0});
  CHECK(nodes_with(backward.loop, Op::Matmul).size() == 1);
}

TEST_CASE("detach stops a gradient") {
  const Loop loop = recurrence(
      2, 3, [](Value x, Value h, Value weight) { return elman_step(detach(x), h, weight); });
  CHECK(backward_of(loop, every_input(loop)).differentiated == std::vector{1, 2});
}

TEST_CASE("steps that are all reached need no flags") {
  const Loop loop = lstm(4, 8);
  const Backward backward = backward_of(loop, every_input(loop));
  CHECK(backward.flagged.empty());
  CHECK(nodes_with(backward.loop, Op::Where).empty());
}

TEST_CASE("an output with gradients at some steps flags every input") {
  const Loop loop = recurrence(2, 3, elman_step);
  PortSet per_step;
  for (const Port& port : loop.outputs) {
    per_step.push_back(port.level == Level::Step);
  }
  const PortSet wanted = every_input(loop);
  const Backward backward =
      differentiate(loop, wanted, {per_step, per_step}, choose_tape(loop, wanted));
  verify(backward.loop, "differentiate");
  CHECK(backward.flagged == std::vector{0, 1, 2});
}

TEST_CASE("the two sides of a branch make a whole again") {
  Loop loop;
  const Value flag = loop.add_input(DType::Bool, {}, Level::Step);
  Condition either = Condition::always().when(flag, true);
  CHECK(!either.is_always());
  either |= Condition::always().when(flag, false);
  CHECK(either.is_always());
}

}  // namespace
}  // namespace loopfuse::testing
