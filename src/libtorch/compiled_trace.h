#pragma once

#include "api/executable.h"
#include "libtorch/trace.h"

namespace loopfuse::detail {

/// Some steps of a compiled trace. Its inputs are the trace's; its results are the last state, then
/// the stacked outputs. A result or an input with no gradient has an undefined tensor for one.
struct CompiledTrace {
  std::shared_ptr<const Executable> executable;
  const Variant* variant;
  std::shared_ptr<const Trace> trace;
  at::Device device;
  int64_t steps = 0;

  /// On its device, in its dtypes, and followed by its numbers.
  [[nodiscard]] Tensors for_kernel(Tensors tensors) const;
  [[nodiscard]] at::Tensor allocate_tape(const Tensors& inputs) const;

  /// In the kernel. These throw BuildError if it cannot be built or launched.
  [[nodiscard]] Tensors forward(const Tensors& inputs, const at::Tensor& tape) const;
  [[nodiscard]] Tensors backward(const Tensors& inputs, const at::Tensor& tape,
                                 const Tensors& given) const;

  /// In libtorch, step by step: slow, but differentiable again.
  [[nodiscard]] Tensors replay(const Tensors& inputs) const;
  [[nodiscard]] Tensors backward_by_replay(Tensors inputs, const Tensors& given) const;
};

Threads torch_threads();

std::vector<bool> which_are_defined(const Tensors& tensors);

Tensors concatenated(std::initializer_list<Tensors> parts);

}  // namespace loopfuse::detail
