#include "libtorch/first_run.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>

#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::detail {
namespace {

constexpr int64_t kCheckedSteps = 5;
constexpr int64_t kCheckedGraphSteps = 2;  // so that the steps cover a graph and plain launches
constexpr double kSingleTolerance = 1e-2;  // either side may use TF32, which keeps three digits
constexpr double kDoubleTolerance = 1e-6;
constexpr double kNoiseFloor = 1e-3;  // of the largest result: less may be all cancellation

Launch shortened(Launch launch) {
  launch.steps = std::min(launch.steps, kCheckedSteps);
  launch.graph_steps = kCheckedGraphSteps;
  return launch;
}

Tensors first_steps(const Launch& trial, const Tensors& inputs) {
  Tensors copies;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_sequence = trial.trace->recording.inputs[i].role == Role::Sequence;
    const at::Tensor part = is_sequence ? inputs[i].narrow(0, 0, trial.steps) : inputs[i];
    copies.push_back(part.detach().clone().set_requires_grad(inputs[i].requires_grad()));
  }
  return copies;
}

double size_of(const at::Tensor& tensor) {
  return std::sqrt(tensor.to(at::kDouble).nan_to_num(0, 0, 0).square().sum().item<double>());
}

void require_close(const Launch& trial, const char* what, const Tensors& ours,
                   const Tensors& theirs) {
  const bool is_single =
      std::ranges::count(trial.trace->recording.tensors, "float32", &RecordedTensor::dtype) > 0;
  const double tolerance = is_single ? kSingleTolerance : kDoubleTolerance;
  double floor = 0;
  for (const at::Tensor& tensor : theirs) {
    floor = std::max(floor, tensor.is_floating_point() ? kNoiseFloor * size_of(tensor) : 0);
  }
  for (size_t i = 0; i < ours.size(); ++i) {
    const double error = size_of(ours[i].to(at::kDouble).sub(theirs[i].to(at::kDouble)));
    const double size = size_of(theirs[i]);
    if (!ours[i].isfinite().equal(theirs[i].isfinite()) || error > tolerance * (size + floor)) {
      throw BuildError(
          text("the GPU kernel's {} differ from libtorch's in the first steps (by {}, against a "
               "norm of {}). Please report it.",
               what, error, size));
    }
  }
}

/// Differs from element to element, and leaves the user's random stream alone.
at::Tensor cotangent_for(const at::Tensor& result) {
  const at::Tensor counts = at::arange(1, result.numel() + 1, result.options());
  return counts.sin().view(result.sizes());
}

}  // namespace

void require_right_values(const Launch& launch, const Tensors& inputs) {
  launch.step.check_once({}, [&] {
    const c10::NoGradGuard no_grad;
    const Launch trial = shortened(launch);
    const Tensors own = first_steps(trial, inputs);
    require_close(trial, "values", trial.forward(own, trial.allocate_tape()), trial.replay(own));
  });
}

void require_right_gradients(const Launch& launch, const Tensors& inputs,
                             const std::vector<bool>& given) {
  launch.step.check_once(given, [&] {
    const Launch trial = shortened(launch);
    const Tensors own = first_steps(trial, inputs);
    const at::Tensor tape = trial.allocate_tape();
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
    require_close(trial, "gradients", with_zeros(trial.backward(own, tape, cotangents)),
                  with_zeros(trial.backward_by_replay(own, cotangents)));
  });
}

}  // namespace loopfuse::detail
