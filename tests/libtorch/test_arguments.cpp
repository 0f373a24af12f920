#include "oracle.h"

namespace loopfuse::testing {
namespace {

Result running_sum(const Tensors& s, const Tensors& x) { return {{s[0] + x[0]}, {s[0]}}; }

std::string complaint(const Step& step, const Tensors& init, const Tensors& xs,
                      const ScanOptions& options = {}) {
  return thrown<std::invalid_argument>([&] { scan(step, init, xs, options); });
}

TEST_CASE("bad arguments are named") {
  const Tensors init{noise({2})};
  const Tensor xs = noise({5, 2});
  CHECK(mentions(complaint(running_sum, init, {xs, noise({4, 2})}), "xs[1] is [4, 2]"));
  CHECK(mentions(complaint(running_sum, init, {xs}, {.length = 3}), "there are 3 steps"));
  CHECK(mentions(complaint(running_sum, init, {noise({})}), "0-d"));
  CHECK(mentions(complaint(running_sum, init, {}), "`length`"));
  CHECK(mentions(complaint(running_sum, init, {}, {.length = -1}), "`length`"));
  CHECK(mentions(complaint(running_sum, {Tensor()}, {xs}), "of init is undefined"));
  CHECK(mentions(complaint(running_sum, {init[0], init[0]}, {xs}), "returned one of 1"));
  const Step forgetful = [](const Tensors& s, const Tensors& /*x*/) -> Result {
    return {s, {Tensor()}};
  };
  CHECK(mentions(complaint(forgetful, init, {xs}), "output is undefined"));
}

TEST_CASE("an error in the step names the op and the shapes") {
  const std::string error =
      thrown<c10::Error>([] { scan(running_sum, {noise({2})}, {noise({5, 3})}); });
  CHECK(mentions(error, "aten::add(float64[2], float64[3])"));
  check_fused(running_sum, {noise({2})}, {noise({5, 2})}, {});  // the recorder is gone
}

TEST_CASE("a bad index at a late step") {
  const Tensor table = leaf({4, 2});
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    return {{s[0] + torch::embedding(table, x[0])}, {}};
  };
  const Tensors init{noise({1, 2})};
  const Tensor tokens = torch::tensor({0, 3, 2, 1, 3}).view({5, 1});
  check_fused(step, init, {tokens}, {table});
  tokens[4] = 4;
  const std::string error =
      thrown<c10::Error>([&] { scan(step, init, {tokens}, {.strict = true}); });
  CHECK(mentions(error, "aten::embedding(float64[4, 2], int64[1])"));
}

TEST_CASE("no steps") {
  const Tensors init{noise({2})};
  const auto [state, ys] = scan(running_sum, init, {noise({0, 2})});
  check_close(state, init);
  check_close(ys, {noise({0, 2})});
}

}  // namespace
}  // namespace loopfuse::testing
