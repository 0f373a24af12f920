#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <source_location>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

namespace loopfuse {

using Tensors = std::vector<at::Tensor>;

struct ScanOptions {
  /// Go from the last element to the first. Outputs keep the order of `xs`.
  bool reverse = false;
  /// Throw CaptureError instead of falling back to a plain loop.
  bool strict = false;
  /// Store O(√T) states, and recompute the rest in backward.
  bool low_memory = false;
  /// The number of steps. Needed only if `xs` is empty.
  std::optional<int64_t> length = std::nullopt;
};

/// A strict scan could not be fused. The message says where and why.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

using StepResult = std::pair<Tensors, Tensors>;
using StepFunction = std::function<StepResult(const Tensors& state, const Tensors& x)>;

StepResult scan(const StepFunction& step, bool step_is_const, const Tensors& init,
                const Tensors& xs, const ScanOptions& options, const std::source_location& where);

}  // namespace detail

/// Runs `std::tie(state, y) = step(state, x)` over the leading axis of `xs`, fused. Returns the
/// last state, and each output stacked along a new leading axis.
///
/// Gradients reach `init`, `xs`, and the tensors and modules that the step captures. The step
/// receives copies, which it may edit in place. It is called for the first two steps only, so it
/// must do the same at every step, and have no effect but its results.
///
/// A step that cannot be fused runs as a plain loop, with one warning for each call site.
/// Throws std::invalid_argument for bad arguments, and whatever the step throws.
template <class Step>
  requires std::is_invocable_r_v<detail::StepResult, Step&, Tensors&, Tensors&>
std::pair<Tensors, Tensors> scan(
    Step&& step, const Tensors& init, const Tensors& xs, const ScanOptions& options = {},
    const std::source_location& where = std::source_location::current()) {
  constexpr bool is_const = std::is_invocable_v<const std::decay_t<Step>&, Tensors&, Tensors&>;
  const auto call = [&step](const Tensors& state, const Tensors& x) -> detail::StepResult {
    std::pair own{state, x};  // a step may take these by reference, and assign to them
    return step(own.first, own.second);
  };
  return detail::scan(call, is_const, init, xs, options, where);
}

}  // namespace loopfuse
