#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "loopfuse/torch.h"
#include "lower/recording.h"
#include "runtime/resources.h"

namespace loopfuse::detail {

/// What libtorch needs, beyond a recorded Call, to make that call again.
struct Dispatch {
  c10::OperatorHandle op;
  std::vector<c10::IValue> literals;  // the arguments, less their tensors
};

/// A step as ATen calls. It holds no tensor. Its inputs are the state, then x, then the tensors
/// that the step captured.
struct Trace {
  Recording recording;
  std::vector<Dispatch> dispatches;  // one per call

  [[nodiscard]] size_t count(Role role) const;
  /// The tensors of the next state, then the outputs.
  [[nodiscard]] std::vector<int> results() const;
  /// Runs the calls in libtorch, and gives the last value of every recorded tensor. The bytes of
  /// each `empty` tensor start as ones, which is NaN in a float.
  [[nodiscard]] Tensors replay(const Tensors& state, const Tensors& x,
                               const Tensors& captured) const;
  /// Makes one call on the tensors in `values`, and puts its results there.
  void run(size_t position, Tensors& values) const;
  /// A step that replays the trace, which must outlive it.
  [[nodiscard]] StepFunction as_step(Tensors captured) const;
  /// Such as "aten::mm(float32[3, 4], float32[4, 5])".
  [[nodiscard]] std::string describe(const Call& call) const;
};

/// Whether the call's result is uninitialised memory.
bool only_allocates(const Call& call);

std::vector<int> operands_of(const Call& call);

/// The tensors among the values and in their lists, undefined ones included.
Tensors tensors_in(c10::ArrayRef<c10::IValue> values);

/// Whether a kernel can read the tensor through its pointer and strides, once it is `resolved`.
bool is_plain_memory(const at::Tensor& tensor);

/// Without a pending conjugation or negation.
at::Tensor resolved(const at::Tensor& tensor);

/// Kernels hold every integer as int64.
at::ScalarType kernel_dtype(at::ScalarType dtype);

Buffers buffers_of(const Tensors& tensors);

/// Counts in-place edits. Zero for an inference tensor, which keeps no count.
int64_t version_of(const at::Tensor& tensor);

}  // namespace loopfuse::detail
