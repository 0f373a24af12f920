#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

// A GPU kernel is trusted once it has agreed with PyTorch on a few steps of real inputs. The check
// looks for a broken kernel, driver or library, so it allows for far more than rounding.
namespace loopfuse {

struct Loop;

/// One tensor from the kernel beside PyTorch's. The norms leave out what is not finite.
struct Comparison {
  double error_norm;
  double expected_norm;
  bool is_float;
  bool is_finite_alike;  // at the same elements
};

/// Runs the first `steps` both in the kernel, with that `GpuQueue::graph_steps`, and in PyTorch.
using Trial = std::function<std::vector<Comparison>(int64_t steps, int64_t graph_steps)>;

/// Throws BuildError, saying that the kernel's `what` differ, if they do.
void check_first_run(const Loop& loop, std::string_view what, int64_t steps, const Trial& trial);

}  // namespace loopfuse
