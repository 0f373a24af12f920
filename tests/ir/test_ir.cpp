#include <doctest/doctest.h>

#include "../support/loops.h"
#include "../support/messages.h"
#include "ir/error.h"

namespace loopfuse::testing {
namespace {

std::string complaint_about(const Loop& loop) {
  return thrown<InternalError>([&] { verify(loop, "a careless pass"); });
}

TEST_CASE("printer lists nodes then carries then outputs") {
  Loop loop = recurrence(2, 3, elman_step);
  loop.graph.rename(loop.carries[0].next, "h");
  CHECK(print(loop) ==
        "%0: step float32[2, 3] = input <0>\n"
        "%1: shared float32[2, 3] = input <1>\n"
        "%2: shared float32[3, 3] = input <2>\n"
        "%3: step float32[2, 3] = state <0, 3>\n"
        "%4: step float32[2, 3] = matmul %3 %2\n"
        "%5: step float32[2, 3] = add %0 %4\n"
        "%6: step float32[2, 3] = tanh %5  # h\n"
        "carry %3: from %1, then %6\n"
        "output per step: %6\n");
}

TEST_CASE("verifier accepts a sound loop") { CHECK(complaint_about(lstm(4, 8)).empty()); }

TEST_CASE("verifier rejects a carry that changes shape") {
  const Loop loop = recurrence(2, 3, [](Value x, Value h, Value) { return concat({h, x}, 1); });
  CHECK(mentions(complaint_about(loop), "after a careless pass, carry %3"));
}

TEST_CASE("verifier rejects a product whose sizes disagree") {
  const Loop loop = recurrence(2, 3, [](Value x, Value h, Value) { return matmul(h, x); });
  CHECK(mentions(complaint_about(loop), "node %4"));
}

TEST_CASE("verifier rejects a slice past the end") {
  const Loop loop =
      recurrence(2, 3, [](Value x, Value h, Value) { return slice(concat({h, x}, 1), 1, 4, 3); });
  CHECK(mentions(complaint_about(loop), "node %5"));
}

TEST_CASE("verifier rejects a per step value written once") {
  Loop loop = recurrence(2, 3, elman_step);
  loop.outputs[0].level = Level::Shared;
  CHECK(mentions(complaint_about(loop), "output %6"));
}

TEST_CASE("equal nodes are stored once") {
  Loop loop;
  const Value x = loop.add_input(DType::Float32, {4}, Level::Step);
  const Value y = loop.add_input(DType::Float32, {4}, Level::Step);
  CHECK(tanh(x * 2).id() == tanh(x * 2).id());
  CHECK(tanh(x * 2).id() != tanh(y * 2).id());
  CHECK(full_like(x, 0.0).id() != full_like(x, -0.0).id());
}

TEST_CASE("trivial nodes fold away") {
  Loop loop;
  const Value x = loop.add_input(DType::Float32, {2, 3}, Level::Step);
  CHECK((x * 1).id() == x.id());
  CHECK(transpose(transpose(x)).id() == x.id());
  CHECK(reshape(reshape(x, {6}), {2, 3}).id() == x.id());
  CHECK((x * 0).op() == Op::Mul);  // x may be infinite
}

TEST_CASE("a node changes as often as its operands") {
  Loop loop;
  const Value x = loop.add_input(DType::Float32, {4}, Level::Step);
  const Value rate = loop.add_input(DType::Float32, {4}, Level::Shared);
  CHECK(exp(rate).level() == Level::Shared);
  CHECK((exp(rate) * x).level() == Level::Step);
}

TEST_CASE("dead nodes are removed") {
  Loop loop = recurrence(2, 3, elman_step);
  const Id live = loop.graph.size();
  exp(loop.value(loop.carries[0].next));
  CHECK(remove_dead_nodes(loop).graph.size() == live);
}

}  // namespace
}  // namespace loopfuse::testing
