#include "harness.h"
#include "loops.h"
#include "passes/shape_products.h"

namespace loopfuse::testing {
namespace {

Loop shaped(const Loop& loop) {
  Loop result = shape_products(loop);
  verify(result, "shape_products");
  return result;
}

TEST(a_product_of_input_and_state_joined_becomes_two) {
  const Loop loop = shaped(recurrence(1, 32, [](Value x, Value h, Value weight) {
    return matmul(concat({x, h}, 1), concat({weight, -weight}, 0));
  }));
  const std::vector<Node> products = nodes_with(loop, Op::Matmul);
  CHECK(products.size() == 2);
  CHECK(products[0].operands[0] == loop.inputs[0].node);
  CHECK(products[1].operands[0] == loop.carries[0].state);
}

TEST(a_weight_on_the_left_moves_to_the_right) {
  const Loop loop = shaped(recurrence(1, 32, [](Value x, Value h, Value weight) {
    return x + transpose(matmul(weight, transpose(h)));
  }));
  const Node product = nodes_with(loop, Op::Matmul).at(0);
  CHECK(product.operands[0] == loop.carries[0].state);
  CHECK(loop.graph[product.operands[1]].level == Level::Shared);
}

TEST(a_dot_product_of_data_becomes_a_sum) {
  const Loop loop = shaped(
      recurrence(1, 32, [](Value x, Value h, Value) { return h * matmul(h, transpose(x)); }));
  CHECK(nodes_with(loop, Op::Matmul).empty());
  CHECK(nodes_with(loop, Op::Sum).size() == 1);
}

TEST(products_in_good_shape_are_left_alone) {
  const Loop loop = lstm(1, 32);
  CHECK(print(shaped(loop)) == print(loop));
}

}  // namespace
}  // namespace loopfuse::testing
