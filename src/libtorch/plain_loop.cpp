#include "libtorch/plain_loop.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "ir/text.h"

namespace loopfuse::detail {

PlainLoop::PlainLoop(Tensors init, Tensors xs, int64_t steps, bool reverse)
    : state_(std::move(init)), xs_(std::move(xs)), steps_(steps), reverse_(reverse) {}

Tensors PlainLoop::next_x() const {
  const int64_t index = reverse_ ? steps_ - 1 - done_ : done_;
  Tensors x;
  for (size_t i = 0; i < xs_.size(); ++i) {
    x.push_back(columns_.empty() ? xs_[i].select(0, index) : columns_[i][index]);
  }
  return x;
}

void PlainLoop::advance(const StepFunction& step) {
  auto [state, y] = step(copies_of(state_), copies_of(next_x()));
  require_defined(state, "the step's state");
  require_defined(y, "the step's output");
  if (state.size() != state_.size()) {
    throw std::invalid_argument(
        text("loopfuse::scan: the step was given a state of {} tensors, but returned one of {}",
             state_.size(), state.size()));
  }
  if (done_ > 0 && y.size() != outputs_.size()) {
    throw std::invalid_argument(text("loopfuse::scan: the step returned {} outputs, and later {}",
                                     outputs_.size(), y.size()));
  }
  outputs_.resize(y.size());
  for (size_t i = 0; i < y.size(); ++i) {
    outputs_[i].push_back(y[i].clone());  // it may be a captured tensor, which later steps edit
  }
  state_ = std::move(state);
  ++done_;
}

StepResult PlainLoop::finish(const StepFunction& step) {
  // The backward of each `select` fills a gradient for the whole sequence; `unbind` fills one.
  for (const at::Tensor& sequence : xs_) {
    columns_.push_back(sequence.unbind(0));
  }
  while (done_ < steps_) {
    advance(step);
  }
  Tensors ys;
  for (Tensors& output : outputs_) {
    if (reverse_) {
      std::ranges::reverse(output);
    }
    ys.push_back(at::stack(output));
  }
  return {copies_of(state_), ys};
}

Tensors copies_of(Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    const bool has_strides = tensor.layout() == at::kStrided;
    tensor = has_strides ? tensor.clone(at::MemoryFormat::Contiguous) : tensor.clone();
  }
  return tensors;
}

void require_defined(const Tensors& tensors, const char* name) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) {
      throw std::invalid_argument(text("loopfuse::scan: tensor {} of {} is undefined", i, name));
    }
  }
}

}  // namespace loopfuse::detail
