#include "libtorch/first_run.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <chrono>
#include <cmath>

namespace loopfuse::detail {
namespace {

/// The same work in the kernel and in libtorch.
struct Contestants {
  std::function<Tensors()> ours;
  std::function<Tensors()> theirs;
};

/// Leaves cuBLAS and cuDNN at full precision while it lives.
class WithoutTf32 {
 public:
  WithoutTf32() { set_convolutions(at::Float32Precision::IEEE); }
  ~WithoutTf32() { set_convolutions(convolutions_); }
  WithoutTf32(const WithoutTf32&) = delete;
  WithoutTf32& operator=(const WithoutTf32&) = delete;

 private:
  static void set_convolutions(at::Float32Precision precision) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV,
                                            precision);
  }

  at::NoTF32Guard products_;
  at::Float32Precision convolutions_ =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV);
};

Tensors first_steps(const CompiledTrace& trial, const Tensors& inputs) {
  Tensors copies;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_sequence = trial.trace->recording.inputs[i].role == Role::Sequence;
    const at::Tensor part = is_sequence ? inputs[i].narrow(0, 0, trial.steps) : inputs[i];
    copies.push_back(part.detach().clone().set_requires_grad(inputs[i].requires_grad()));
  }
  return copies;
}

at::Tensor as_doubles(const at::Tensor& tensor) {
  return (tensor.is_complex() ? at::view_as_real(resolved(tensor)) : tensor).to(at::kDouble);
}

double norm_of(const at::Tensor& tensor) {
  return std::sqrt(as_doubles(tensor).nan_to_num(0, 0, 0).square().sum().item<double>());
}

std::vector<Comparison> compare(const Tensors& ours, const Tensors& theirs) {
  std::vector<Comparison> comparisons;
  comparisons.reserve(ours.size());
  for (size_t i = 0; i < ours.size(); ++i) {
    comparisons.push_back({norm_of(as_doubles(ours[i]).sub(as_doubles(theirs[i]))),
                           norm_of(theirs[i]),
                           theirs[i].is_floating_point() || theirs[i].is_complex(),
                           ours[i].isfinite().equal(theirs[i].isfinite())});
  }
  return comparisons;
}

/// Differs from element to element, and leaves the user's random stream alone.
at::Tensor cotangent_for(const at::Tensor& result) {
  const at::Tensor counts = at::arange(1, result.numel() + 1, result.options().dtype(at::kDouble));
  return counts.sin().to(result.scalar_type()).view(result.sizes());
}

double seconds_of(const std::function<Tensors()>& work, at::Device device) {
  const auto now = [device] {
    at::zeros({}, device).item();  // waits for the stream
    return std::chrono::steady_clock::now();
  };
  const auto start = now();
  work();
  return std::chrono::duration<double>(now() - start).count();
}

/// `enter` is given the first steps of the loop, and inputs of their own.
Trial trial_of(const CompiledTrace& compiled, const Tensors& inputs,
               const std::function<Contestants(const CompiledTrace&, const Tensors&)>& enter) {
  const auto contestants = [&compiled, &inputs, enter](int64_t steps) {
    CompiledTrace shortened = compiled;
    shortened.steps = steps;
    return enter(shortened, first_steps(shortened, inputs));
  };
  const auto compare_steps = [contestants](int64_t steps) {
    const WithoutTf32 exact;
    const auto [ours, theirs] = contestants(steps);
    return compare(ours(), theirs());
  };
  const auto race = [contestants, device = compiled.device](int64_t steps) {
    const auto [ours, theirs] = contestants(steps);
    return Seconds{seconds_of(ours, device), seconds_of(theirs, device)};
  };
  const auto warn = [](const std::string& times) {
    TORCH_WARN_ONCE("loopfuse::scan is slower than a plain loop on this GPU: ", times);
  };
  return {compare_steps, race, warn};
}

Contestants for_values(const CompiledTrace& trial, const Tensors& own) {
  return {[=] { return trial.forward(own, trial.allocate_tape(own)); },
          [=] { return trial.replay(own); }};
}

Contestants for_gradients(const CompiledTrace& trial, const Tensors& own,
                          const std::vector<bool>& given) {
  Tensors cotangents = trial.forward(own, trial.allocate_tape(own));
  for (size_t i = 0; i < cotangents.size(); ++i) {
    cotangents[i] = given[i] ? cotangent_for(cotangents[i]) : at::Tensor();
  }
  const auto with_zeros = [own](Tensors gradients) {
    for (size_t i = 0; i < own.size(); ++i) {
      gradients[i] = gradients[i].defined() ? gradients[i] : at::zeros_like(own[i]);
    }
    return gradients;
  };
  const auto ours = [=] {
    const at::Tensor tape = trial.allocate_tape(own);
    std::ignore = trial.forward(own, tape);
    return with_zeros(trial.backward(own, tape, cotangents));
  };
  return {ours, [=] { return with_zeros(trial.backward_by_replay(own, cotangents)); }};
}

}  // namespace

void prepare_forward(const CompiledTrace& compiled, const Tensors& inputs) {
  const c10::NoGradGuard no_grad;
  compiled.variant->prepare_forward(compiled.steps, trial_of(compiled, inputs, for_values));
}

void prepare_backward(const CompiledTrace& compiled, const Tensors& inputs,
                      const std::vector<bool>& given) {
  const auto enter = [&given](const CompiledTrace& trial, const Tensors& own) {
    return for_gradients(trial, own, given);
  };
  compiled.variant->prepare_backward(given, {}, compiled.steps, trial_of(compiled, inputs, enter));
}

}  // namespace loopfuse::detail
