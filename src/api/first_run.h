#pragma once

#include <cstdint>
#include <functional>
#include <string>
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

struct Seconds {
  double kernel;
  double pytorch;
};

/// The front end's part. Its first two functions run some steps both in the kernel and in PyTorch.
struct Trial {
  /// Neither side may use TF32, whose rounding is enough to flip a spike.
  std::function<std::vector<Comparison>(int64_t steps)> compare;
  std::function<Seconds(int64_t steps)> race;
  std::function<void(const std::string& message)> warn;

  explicit operator bool() const { return compare != nullptr; }
};

/// Throws BuildError, saying that the kernel's `what` differ, if they do.
void check_first_run(const Loop& loop, std::string_view what, int64_t steps, const Trial& trial);

/// Warns if the kernel is slower. It runs all the same, since results must not depend on timing.
void time_first_run(int64_t steps, const Trial& trial);

}  // namespace loopfuse
