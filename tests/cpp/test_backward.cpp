#include "autodiff/backward.h"
#include "autodiff/reach.h"
#include "harness.h"
#include "loops.h"

namespace loopfuse::testing {
namespace {

Backward backward_of(const Loop& loop, const PortSet& wanted) {
  Backward backward = differentiate(loop, wanted, every_output(loop), choose_tape(loop, wanted));
  verify(backward.loop, "differentiate");
  return backward;
}

TEST(an_lstm_saves_no_more_than_its_gates_and_states) {
  const Loop loop = lstm(4, 8);
  int64_t saved = 0;
  for (const Id id : choose_tape(loop, every_input(loop))) {
    CHECK(loop.graph[id].level == Level::Step);
    CHECK(loop.graph[id].op != Op::Input);
    saved += loop.graph[id].elements();
  }
  CHECK(saved == (4 + 2) * loop.graph[loop.carries[0].state].elements());
}

TEST(a_linear_recurrence_needs_a_tape_only_for_its_weight) {
  const Loop loop = recurrence(2, 3, [](Value x, Value h, Value w) { return x + matmul(h, w); });
  CHECK(choose_tape(loop, {true, true, false}).empty());
  CHECK(choose_tape(loop, {false, false, true}) == std::vector{loop.carries[0].state});
}

TEST(each_gradient_has_the_shape_and_level_of_its_input) {
  const Loop loop = lstm(4, 8);
  const Backward backward = backward_of(loop, every_input(loop));
  CHECK(backward.differentiated == std::vector{0, 1, 2, 3, 4, 5});
  for (int i = 0; i < count_of(loop.inputs); ++i) {
    const Port& gradient = backward.loop.outputs[i];
    CHECK(gradient.level == loop.inputs[i].level);
    CHECK(backward.loop.graph[gradient.node].shape == loop.graph[loop.inputs[i].node].shape);
  }
}

TEST(the_backward_repeats_no_forward_product) {
  const Loop loop = lstm(4, 8);
  CHECK(nodes_with(backward_of(loop, every_input(loop)).loop, Op::Matmul).size() == 4);
}

TEST(unwanted_gradients_are_not_computed) {
  const Backward backward = backward_of(recurrence(2, 3, elman_step), {true, false, false});
  CHECK(backward.differentiated == std::vector{0});
  CHECK(nodes_with(backward.loop, Op::Matmul).size() == 1);
}

TEST(detach_stops_a_gradient) {
  const Loop loop = recurrence(
      2, 3, [](Value x, Value h, Value weight) { return elman_step(detach(x), h, weight); });
  CHECK(backward_of(loop, every_input(loop)).differentiated == std::vector{1, 2});
}

TEST(steps_that_are_all_reached_need_no_flags) {
  const Loop loop = lstm(4, 8);
  const Backward backward = backward_of(loop, every_input(loop));
  CHECK(backward.flagged.empty());
  CHECK(nodes_with(backward.loop, Op::Where).empty());
}

TEST(an_output_with_gradients_at_some_steps_flags_every_input) {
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

TEST(the_two_sides_of_a_branch_make_a_whole_again) {
  Loop loop;
  const Value flag = loop.add_input(DType::Bool, {}, Level::Step);
  Condition either = Condition::always().when(flag, true);
  CHECK(!either.is_always());
  either |= Condition::always().when(flag, false);
  CHECK(either.is_always());
}

}  // namespace
}  // namespace loopfuse::testing
