#include <doctest/doctest.h>

#include "../support/loops.h"
#include "passes/split_rows.h"

namespace loopfuse::testing {
namespace {

RowSplit split(const Loop& loop) {
  RowSplit result = split_rows(loop, every_input(loop));
  verify(result.loop, "split_rows");
  return result;
}

TEST_CASE("rows are found when batch equals width") {
  const auto [loop, rows] = split(recurrence(8, 8, elman_step));
  CHECK(rows == 8);
  CHECK(loop.graph[loop.carries[0].state].shape == Shape{1, 8});
  CHECK(loop.inputs[0].row_axis == 0);
  CHECK(loop.inputs[1].level == Level::Row);
  CHECK(loop.inputs[2].row_axis == -1);
  CHECK(loop.graph[loop.inputs[2].node].shape == Shape{8, 8});
}

TEST_CASE("rows may lie along the last axis") {
  const RowSplit result = split(
      recurrence(8, 8, [](Value x, Value h, Value weight) { return tanh(x + matmul(weight, h)); }));
  CHECK(result.rows == 8);
  CHECK(result.loop.inputs[0].row_axis == 1);
}

TEST_CASE("rows survive a reshape that merges them with heads") {
  const RowSplit result = split(recurrence(4, 6, [](Value x, Value h, Value) {
    const Value heads = reshape(h + x, {8, 3});
    return reshape(heads / sum(heads, {1}), {4, 6});
  }));
  CHECK(result.rows == 4);
}

TEST_CASE("rows that share a statistic are not split") {
  const RowSplit result = split(recurrence(8, 8, [](Value x, Value h, Value weight) {
    return elman_step(x, h - sum(h, {0}) / 8, weight);
  }));
  CHECK(result.rows == 1);
}

TEST_CASE("rows that meet through a transposition are not split") {
  const auto step = [](Value x, Value h, Value) { return tanh(x + transpose(h)); };
  CHECK(split(recurrence(8, 8, step)).rows == 1);
}

TEST_CASE("a wide last axis gives rows unless it is summed") {
  const auto [loop, rows] =
      split(recurrence(1, 1000, [](Value x, Value h, Value) { return x * h; }));
  CHECK(rows == 5);
  CHECK(loop.graph[loop.carries[0].state].shape == Shape{1, 200});
  const auto normalized = [](Value x, Value h, Value) { return x / sum(h, {1}); };
  CHECK(split(recurrence(1, 1000, normalized)).rows == 1);
}

TEST_CASE("every batch size gives the same loop") {
  const std::string expected = print(split(lstm(3, 8)).loop);
  for (const int64_t batch : {2, 8, 27, 32}) {
    CHECK(print(split(lstm(batch, 8)).loop) == expected);
  }
}

}  // namespace
}  // namespace loopfuse::testing
