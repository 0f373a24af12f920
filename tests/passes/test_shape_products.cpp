#include <doctest/doctest.h>

#include "../support/loops.h"
#include "passes/shape_products.h"

namespace loopfuse::testing {
namespace {

Loop shaped(const Loop& loop) {
  Loop result = shape_products(loop);
  verify(result, "shape_products");
  return result;
}

TEST_CASE("a product of input and state joined becomes two") {
  const Loop loop = shaped(recurrence(1, 32, [](Value x, Value h, Value weight) {
    return matmul(concat({x, h}, 1), concat({weight, -weight}, 0));
  }));
  const std::vector<Node> products = nodes_with(loop, Op::Matmul);
  CHECK(products.size() == 2);
  CHECK(products[0].operands[0] == loop.inputs[0].node);
  CHECK(products[1].operands[0] == loop.carries[0].state);
}

TEST_CASE("a weight on the left moves to the right") {
  const Loop loop = shaped(recurrence(1, 32, [](Value x, Value h, Value weight) {
    return x + transpose(matmul(weight, transpose(h)));
  }));
  const Node product = nodes_with(loop, Op::Matmul).at(0);
  CHECK(product.operands[0] == loop.carries[0].state);
  CHECK(loop.graph[product.operands[1]].level == Level::Shared);
}

TEST_CASE("a dot product of data becomes a sum") {
  const Loop loop = shaped(
      recurrence(1, 32, [](Value x, Value h, Value) { return h * matmul(h, transpose(x)); }));
  CHECK(nodes_with(loop, Op::Matmul).empty());
  CHECK(nodes_with(loop, Op::Sum).size() == 1);
}

TEST_CASE("products in good shape are left alone") {
  const Loop loop = lstm(1, 32);
  CHECK(print(shaped(loop)) == print(loop));
}

}  // namespace
}  // namespace loopfuse::testing
