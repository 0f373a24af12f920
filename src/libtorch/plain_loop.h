#pragma once

#include "loopfuse/torch.h"

namespace loopfuse::detail {

/// A scan that libtorch runs one step at a time. It defines what a fused one computes: every step
/// receives contiguous copies, and its outputs are taken as they are when it ends.
class PlainLoop {
 public:
  PlainLoop(Tensors init, Tensors xs, int64_t steps, bool reverse);

  [[nodiscard]] int64_t steps() const { return steps_; }

  /// Runs the next step.
  void advance(const StepFunction& step);
  /// Runs the steps that remain, and gives the last state and the stacked outputs.
  StepResult finish(const StepFunction& step);

 private:
  [[nodiscard]] Tensors next_x() const;

  Tensors state_;
  Tensors xs_;
  int64_t steps_;
  bool reverse_;
  int64_t done_ = 0;
  std::vector<Tensors> columns_;  // `xs_` unbound, once it is clear that every step is needed
  std::vector<Tensors> outputs_;  // by output, then by step
};

Tensors copies_of(Tensors tensors);

/// Throws std::invalid_argument if one of the tensors is undefined.
void require_defined(const Tensors& tensors, const char* name);

}  // namespace loopfuse::detail
