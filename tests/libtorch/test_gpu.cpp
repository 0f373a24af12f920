// These exist only where libtorch has a `cuda` device: a real one, or that of tests/cuda.

#include <cstdlib>
#include <iostream>

#include "oracle.h"

namespace loopfuse::testing {
namespace {

Tensor gpu_leaf(at::IntArrayRef shape) { return noise(shape).to(torch::kCUDA).requires_grad_(); }

/// A recurrence that also uses a number and indices on the CPU.
struct GpuRnn {
  Tensor w = gpu_leaf({4, 4});
  Tensor gain = leaf({});
  Tensor order = torch::tensor({2, 0, 1});
  Tensors init{gpu_leaf({3, 4})};
  Tensors xs{gpu_leaf({9, 3, 4})};
  Tensors leaves{w, gain, init[0], xs[0]};
  Step step = [this](const Tensors& s, const Tensors& x) -> Result {
    Tensor h = torch::tanh(x[0].matmul(w) * gain) + s[0].index({order});
    h.index_put_({0, 0}, 0.5);
    return {{h}, {h}};
  };
};

bool can_run(bool with_fault) {
  return at::hasCUDA() && with_fault == (std::getenv("FAKE_CUDA_FAULT") != nullptr);
}

TEST_CASE("on a gpu it agrees with the plain loop" * doctest::skip(!can_run(false))) {
  Warnings warnings;  // a backward that failed its check would be right too
  const GpuRnn rnn;
  check_fused(rnn.step, rnn.init, rnn.xs, rnn.leaves);
  check_fused(rnn.step, rnn.init, rnn.xs, rnn.leaves, {.reverse = true, .low_memory = true});
  CHECK(warnings.messages.empty());
}

TEST_CASE("on a gpu results on the cpu fall back" * doctest::skip(!can_run(false))) {
  const GpuRnn rnn;
  const Step step = [](const Tensors& s, const Tensors& x) -> Result { return {s, {x[0].cpu()}}; };
  const std::string error =
      thrown<CaptureError>([&] { scan(step, rnn.init, rnn.xs, {.strict = true}); });
  CHECK(mentions(error, "also on another device"));
}

/// Run with FAKE_CUDA_FAULT set. Prints the warning.
TEST_CASE("on a gpu a fault falls back" * doctest::skip(!can_run(true))) {
  Warnings warnings;
  const GpuRnn rnn;
  check_same(scan(rnn.step, rnn.init, rnn.xs), by_hand(rnn.step, rnn.init, rnn.xs), rnn.leaves);
  REQUIRE(warnings.messages.size() == 1);
  std::cout << warnings.messages[0] << '\n';
}

}  // namespace
}  // namespace loopfuse::testing
