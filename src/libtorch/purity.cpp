#include "libtorch/purity.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstring>

#include "api/fingerprint.h"
#include "ir/error.h"
#include "ir/text.h"
#include "libtorch/plain_loop.h"

namespace loopfuse::detail {
namespace {

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type() &&
         (a.numel() == 0 || std::memcmp(a.cpu().contiguous().const_data_ptr(),
                                        b.cpu().contiguous().const_data_ptr(), a.nbytes()) == 0);
}

/// Ops such as `svdvals` take another algorithm when no gradient is needed.
bool differ_by_rounding(const at::Tensor& a, const at::Tensor& b) {
  const bool is_double = c10::toRealValueType(b.scalar_type()) == at::kDouble;
  const double tolerance = is_double ? 1e-10 : 1e-4;  // well over half of the digits
  const bool is_float = b.is_floating_point() || b.is_complex();
  return is_float && a.sub(b).norm().le(b.norm().mul(tolerance)).item<bool>();
}

/// Indexing wraps each number in a new tensor, without an ATen call.
bool are_same_number(const at::Tensor& a, const at::Tensor& b) {
  return a.dim() == 0 && !a.requires_grad() && !b.requires_grad() && have_same_bits(a, b);
}

/// The tensors that the step received or made.
Tensors own_tensors(const Probe& probe) {
  Tensors own = probe.values;
  for (const RecordedInput& input : probe.trace.recording.inputs) {
    if (input.role == Role::Invariant) {
      own[input.tensor].reset();
    }
  }
  std::erase_if(own, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return own;
}

}  // namespace

void require_same_steps(const Probe& first, const Probe& second) {
  const Recording& a = first.trace.recording;
  const Recording& b = second.trace.recording;
  if (fingerprint(a) != fingerprint(b)) {
    const auto print = [](const Call& call) { return fingerprint(call); };
    const auto call = std::ranges::mismatch(a.calls, b.calls, {}, print, print).in2;
    throw Unsupported(text(
        "the second step differs from the first in {}. Keep the shapes and dtypes of the state "
        "fixed, and pass whatever changes in the state or in xs",
        call != b.calls.end() ? second.trace.describe(*call) : "its shapes or results"));
  }
  for (size_t i = 0; i < first.captured.size(); ++i) {
    const at::Tensor& tensor = first.captured[i];
    if (!tensor.is_same(second.captured[i]) && !are_same_number(tensor, second.captured[i])) {
      throw Unsupported(
          text("a captured tensor of shape [{}] is another one at the second step. Pass whatever "
               "changes in the state or in xs",
               join(tensor.sizes())));
    }
  }
}

void require_plain_autograd(const Probe& probe) {
  if (!c10::GradMode::is_enabled()) {
    return;
  }
  if (probe.has_custom_function && std::ranges::any_of(probe.values, &at::Tensor::requires_grad)) {
    throw Unsupported(
        "the step uses a custom autograd Function, whose backward cannot be recorded. Write its "
        "gradient with `detach()`");
  }
  for (const at::Tensor& tensor : own_tensors(probe)) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta != nullptr && (meta->cpp_hooks_list_ || meta->retains_grad_ || meta->requires_grad_)) {
      throw Unsupported("the step puts a hook on one of its tensors, or asks for its gradient");
    }
  }
}

void require_faithful_trace(const Probe& probe, bool has_host_calls) {
  const c10::NoGradGuard no_grad;
  const Recording& recording = probe.trace.recording;
  std::vector<int> compared = probe.trace.results();
  for (const Call& call : recording.calls) {
    if (only_allocates(call)) {
      compared.insert(compared.end(), call.results.begin(), call.results.end());
    }
  }
  const Tensors replayed = probe.trace.replay(probe.state, probe.x, probe.captured);
  for (const int tensor : compared) {
    const at::Tensor& seen = probe.values[tensor];
    if (!have_same_bits(replayed[tensor], seen) &&
        !(has_host_calls && differ_by_rounding(replayed[tensor], seen))) {
      throw Unsupported(
          "a tensor is filled through a pointer, or left uninitialised. If it is a constant, make "
          "it before the scan");
    }
  }
}

void EscapeDetector::track(const Probe& probe) {
  for (const at::Tensor& tensor : own_tensors(probe)) {
    tensors_.emplace_back(tensor.getIntrusivePtr());
  }
}

bool EscapeDetector::any_alive() const {
  return std::ranges::any_of(tensors_, [](const auto& tensor) { return !tensor.expired(); });
}

}  // namespace loopfuse::detail
