#include "harness.h"
#include "loops.h"
#include "passes/split_rows.h"

namespace loopfuse::testing {
namespace {

RowSplit split(const Loop& loop) {
  RowSplit result = split_rows(loop, every_input(loop));
  verify(result.loop, "split_rows");
  return result;
}

TEST(rows_are_found_when_batch_equals_width) {
  const auto [loop, rows] = split(recurrence(8, 8, elman_step));
  CHECK(rows == 8);
  CHECK(loop.graph[loop.carries[0].state].shape == Shape{1, 8});
  CHECK(loop.inputs[0].row_axis == 0);
  CHECK(loop.inputs[1].level == Level::Row);
  CHECK(loop.inputs[2].row_axis == -1);
  CHECK(loop.graph[loop.inputs[2].node].shape == Shape{8, 8});
}

TEST(rows_may_lie_along_the_last_axis) {
  const RowSplit result = split(
      recurrence(8, 8, [](Value x, Value h, Value weight) { return tanh(x + matmul(weight, h)); }));
  CHECK(result.rows == 8);
  CHECK(result.loop.inputs[0].row_axis == 1);
}

TEST(rows_survive_a_reshape_that_merges_them_with_heads) {
  const RowSplit result = split(recurrence(4, 6, [](Value x, Value h, Value) {
    const Value heads = reshape(h + x, {8, 3});
    return reshape(heads / sum(heads, {1}), {4, 6});
  }));
  CHECK(result.rows == 4);
}

TEST(rows_that_share_a_statistic_are_not_split) {
  const RowSplit result = split(recurrence(8, 8, [](Value x, Value h, Value weight) {
    return elman_step(x, h - sum(h, {0}) / 8, weight);
  }));
  CHECK(result.rows == 1);
}

TEST(rows_that_meet_through_a_transposition_are_not_split) {
  const auto step = [](Value x, Value h, Value) { return tanh(x + transpose(h)); };
  CHECK(split(recurrence(8, 8, step)).rows == 1);
}

TEST(a_wide_last_axis_gives_rows_unless_it_is_summed) {
  const auto [loop, rows] =
      split(recurrence(1, 1000, [](Value x, Value h, Value) { return x * h; }));
  CHECK(rows == 5);
  CHECK(loop.graph[loop.carries[0].state].shape == Shape{1, 200});
  const auto normalized = [](Value x, Value h, Value) { return x / sum(h, {1}); };
  CHECK(split(recurrence(1, 1000, normalized)).rows == 1);
}

TEST(every_batch_size_gives_the_same_loop) {
  const std::string expected = print(split(lstm(3, 8)).loop);
  for (const int64_t batch : {2, 8, 27, 32}) {
    CHECK(print(split(lstm(batch, 8)).loop) == expected);
  }
}

}  // namespace
}  // namespace loopfuse::testing
