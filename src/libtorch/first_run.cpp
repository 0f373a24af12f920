#include "libtorch/first_run.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace loopfuse::detail {
namespace {

CompiledTrace shortened(CompiledTrace compiled, int64_t steps, int64_t graph_steps) {
  compiled.steps = steps;
  compiled.graph_steps = graph_steps;
  return compiled;
}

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

}  // namespace

void prepare_forward(const CompiledTrace& compiled, const Tensors& inputs) {
  compiled.variant->prepare_forward(compiled.steps, [&](int64_t steps, int64_t graph_steps) {
    const c10::NoGradGuard no_grad;
    const CompiledTrace trial = shortened(compiled, steps, graph_steps);
    const Tensors own = first_steps(trial, inputs);
    return compare(trial.forward(own, trial.allocate_tape(own)), trial.replay(own));
  });
}

void prepare_backward(const CompiledTrace& compiled, const Tensors& inputs,
                      const std::vector<bool>& given) {
  compiled.variant->prepare_backward(
      given, {}, compiled.steps, [&](int64_t steps, int64_t graph_steps) {
        const CompiledTrace trial = shortened(compiled, steps, graph_steps);
        const Tensors own = first_steps(trial, inputs);
        const at::Tensor tape = trial.allocate_tape(own);
        Tensors cotangents = trial.forward(own, tape);
        for (size_t i = 0; i < cotangents.size(); ++i) {
          cotangents[i] = given[i] ? cotangent_for(cotangents[i]) : at::Tensor();
        }
        const auto with_zeros = [&own](Tensors gradients) {
          for (size_t i = 0; i < own.size(); ++i) {
            gradients[i] = gradients[i].defined() ? gradients[i] : at::zeros_like(own[i]);
          }
          return gradients;
        };
        return compare(with_zeros(trial.backward(own, tape, cotangents)),
                       with_zeros(trial.backward_by_replay(own, cotangents)));
      });
}

}  // namespace loopfuse::detail
