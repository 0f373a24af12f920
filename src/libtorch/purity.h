#pragma once

#include "libtorch/recorder.h"

// A trace may replace the step only if the step does nothing else, and the same every time. C++
// gives no way to prove that, so these look for the marks that other steps leave. The `require`
// functions throw Unsupported.

namespace loopfuse::detail {

/// Both steps made the same calls on the same captured tensors.
void require_same_steps(const Probe& first, const Probe& second);

/// Nothing was attached to autograd that the trace's own derivative would leave out.
void require_plain_autograd(const Probe& probe);

/// Replaying the trace gives what the step gave, so nothing was written through a pointer.
/// Call it only once the trace is known to edit no captured tensor. It may edit the probe's copies
/// of the state and of x.
void require_faithful_trace(const Probe& probe, bool has_host_calls);

/// Finds out whether a step kept one of its tensors, by who is left once the loop lets go.
class EscapeDetector {
 public:
  void track(const Probe& probe);
  [[nodiscard]] bool any_alive() const;

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensors_;
};

}  // namespace loopfuse::detail
