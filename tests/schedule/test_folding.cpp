#include <doctest/doctest.h>

#include <algorithm>

#include "../support/loops.h"
#include "pipeline.h"
#include "schedule/schedule.h"

namespace loopfuse::testing {
namespace {

/// Whether the gradient of a product of windows is added straight into the image's. The image has
/// 8 channels of 66 pixels, and `arrange` makes matrices of its windows.
bool adds_into_image(const std::function<Value(Value windows)>& arrange) {
  const Loop loop = recurrence(8, 66, [&](Value x, Value h, Value) {
    const Value matrices = arrange(window(h, 1, 3, 1, 1));
    const Shape filters{matrices.size(0), 8, matrices.size(1)};
    const Value product = matmul(broadcast(unsqueeze(sum(x, {1}), 0), filters), matrices);
    return x + reshape(sum(tanh(product), {0, 2}), {8, 1});
  });
  const Backward backward = backward_loop(prepare(loop, every_input(loop)), every_output(loop));
  const Schedule schedule = make_schedule(backward.loop, Dialect::Cpu);
  return std::ranges::any_of(schedule.in(Phase::Step), [](const Task& task) {
    const auto* call = std::get_if<ProductCall>(&task);
    return call != nullptr && call->product.c.row_folds.run != 0;
  });
}

TEST_CASE("the gradient of windows is never in memory") {
  CHECK(adds_into_image([](Value windows) { return reshape(windows, {1, 24, 64}); }));
}

TEST_CASE("matrices that overlap are not added at once") {
  const auto four_channels_every = [](int64_t step) {
    return [step](Value windows) {
      const Value groups = permute(window(windows, 0, 4, step, 1), {1, 0, 2, 3});
      return reshape(groups, {groups.size(0), 12, 64});
    };
  };
  CHECK(adds_into_image(four_channels_every(4)));
  CHECK(!adds_into_image(four_channels_every(1)));
}

}  // namespace
}  // namespace loopfuse::testing
