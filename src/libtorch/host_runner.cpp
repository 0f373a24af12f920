#include "libtorch/host_runner.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

namespace loopfuse::detail {
namespace {

class TraceRunner : public HostRunner {
 public:
  TraceRunner(const Trace& trace, at::Device device, HostRequest request)
      : trace_(trace),
        call_(trace.recording.calls.at(request.call)),
        device_(device),
        request_(std::move(request)),
        arguments_(trace.recording.tensors.size()) {
    for (const int tensor : operands_of(call_)) {
      arguments_[tensor] = zeros_for(tensor);
    }
    for (const int tensor : request_.gradients) {
      gradients_.push_back(zeros_for(tensor));
    }
    for (const int tensor : request_.results) {
      results_.push_back(zeros_for(tensor));
    }
  }

  Buffers operands() override {
    Tensors tensors;
    for (const int tensor : request_.arguments) {
      tensors.push_back(arguments_[tensor]);
    }
    tensors.insert(tensors.end(), gradients_.begin(), gradients_.end());
    return buffers_of(tensors);
  }

  Buffers results() override { return buffers_of(results_); }

  void run(int64_t /*step*/) override {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::AutoGradMode mode(request_.is_backward);
    Tensors values = arguments_;
    for (const int tensor : operands_of(call_)) {
      values[tensor] = values[tensor].to(dtype_of(tensor));
    }
    const Tensors found =
        request_.is_backward ? backward(std::move(values)) : forward(std::move(values));
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!found[i].defined()) {
        results_[i].zero_();
        continue;
      }
      TORCH_CHECK(found[i].sizes() == results_[i].sizes(), trace_.describe(call_),
                  " gives another shape than at the first step");
      results_[i].copy_(found[i].to_dense());
    }
  }

 private:
  [[nodiscard]] at::ScalarType dtype_of(int tensor) const {
    return c10::getStringToDtypeMap().at(trace_.recording.tensors[tensor].dtype);
  }

  [[nodiscard]] at::Tensor zeros_for(int tensor) const {
    return at::zeros(trace_.recording.tensors[tensor].shape,
                     at::TensorOptions(device_).dtype(kernel_dtype(dtype_of(tensor))));
  }

  void call(Tensors& values) const {
    if (call_.target >= 0) {
      values[call_.target] = values[call_.target].clone();
    }
    trace_.run(request_.call, values);
  }

  [[nodiscard]] Tensors forward(Tensors values) const {
    call(values);
    Tensors results;
    for (const int tensor : request_.results) {
      results.push_back(values[tensor]);
    }
    return results;
  }

  [[nodiscard]] Tensors backward(Tensors values) const {
    Tensors leaves;
    for (const int tensor : request_.results) {
      leaves.push_back(values[tensor] = values[tensor].detach().requires_grad_());
    }
    call(values);
    Tensors roots;
    Tensors given;
    for (size_t i = 0; i < gradients_.size(); ++i) {
      if (const at::Tensor& result = values[request_.gradients[i]]; result.requires_grad()) {
        roots.push_back(result);
        given.push_back(gradients_[i]);
      }
    }
    return roots.empty() ? Tensors(leaves.size())
                         : torch::autograd::grad(roots, leaves, given, /*retain_graph=*/false,
                                                 /*create_graph=*/false, /*allow_unused=*/true);
  }

  const Trace& trace_;
  const Call& call_;
  at::Device device_;
  HostRequest request_;
  Tensors arguments_;  // by position in the recording
  Tensors gradients_;
  Tensors results_;
};

}  // namespace

std::unique_ptr<HostRunner> open_host_call(const Trace& trace, at::Device device,
                                           const HostRequest& request) {
  return std::make_unique<TraceRunner>(trace, device, request);
}

}  // namespace loopfuse::detail
