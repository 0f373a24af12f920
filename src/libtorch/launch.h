#pragma once

#include "embedding/compiled_step.h"
#include "libtorch/trace.h"

namespace loopfuse::detail {

/// Some steps of a compiled trace. Its inputs are the trace's; its results are the last state, then
/// the stacked outputs. A result or an input with no gradient has an undefined tensor for one.
struct Launch {
  CompiledStep step;
  std::shared_ptr<const Trace> trace;
  at::Device device;
  int64_t steps = 0;
  int64_t graph_steps = 32;  // in each replay of a CUDA graph

  [[nodiscard]] at::Tensor allocate_tape() const;

  /// In the kernel. These throw BuildError if it cannot be built or launched.
  [[nodiscard]] Tensors forward(const Tensors& inputs, const at::Tensor& tape) const;
  [[nodiscard]] Tensors backward(const Tensors& inputs, const at::Tensor& tape,
                                 const Tensors& given) const;

  /// In libtorch, step by step: slow, but differentiable again.
  [[nodiscard]] Tensors replay(const Tensors& inputs) const;
  [[nodiscard]] Tensors backward_by_replay(Tensors inputs, const Tensors& given) const;
};

std::vector<bool> which_are_defined(const Tensors& tensors);

Tensors concatenated(std::initializer_list<Tensors> parts);

}  // namespace loopfuse::detail
