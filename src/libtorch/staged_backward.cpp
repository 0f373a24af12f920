#include "libtorch/staged_backward.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace loopfuse::detail {
namespace {

/// One part of a gradient, over so many steps.
struct StageRun : torch::CustomClassHolder {
  StageRun(StagedGradient::Part part, int64_t steps, const Tensors& inputs)
      : part(std::move(part)), steps(steps) {
    Flags wanted;
    for (const at::Tensor& input : inputs) {
      wanted.push_back(c10::GradMode::is_enabled() && input.requires_grad());
    }
    variant = &this->part.executable->variant({wanted});
  }

  StagedGradient::Part part;
  int64_t steps;
  const Variant* variant;
};

Tensors run_stages(const StagedGradient& gradient, const Tensors& inputs, const Tensors& given,
                   int64_t steps);

Tensors stage_backward(const StageRun& run, const Tensors& inputs, const at::Tensor& tape,
                       const Tensors& given) {
  const Flags is_given = which_are_defined(given);
  if (c10::GradMode::is_enabled()) {
    const auto* again = run.part.executable->staged_gradient(run.variant->key().wanted, is_given);
    return run_stages(*again, inputs, given, run.steps);
  }
  Tensors gradients(inputs.size());
  Tensors targets;
  for (const int input : run.variant->prepare_backward(is_given, {}, run.steps, {}).inputs) {
    targets.push_back(gradients[input] = at::empty_like(inputs[input]));
  }
  run.variant->backward(buffers_of(inputs), buffers_of(given), buffers_of(targets), tape.data_ptr(),
                        run.steps, {.threads = torch_threads()});
  return gradients;
}

struct StageNode : torch::autograd::Function<StageNode> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList given,
                         const c10::intrusive_ptr<StageRun>& run) {
    Tensors results;
    Tensors constants;
    for (auto [dtype, shape, is_per_step] : run->part.results) {
      shape.insert(shape.begin(), is_per_step ? 1 : 0, run->steps);
      results.push_back(
          at::empty(shape, c10::getStringToDtypeMap().at(std::string(name_of(dtype)))));
      if (!run->variant->differentiable()[results.size() - 1]) {
        constants.push_back(results.back());
      }
    }
    const at::Tensor tape = at::empty({run->variant->tape_bytes(run->steps)}, at::kByte);
    run->variant->prepare_forward(run->steps, {});
    run->variant->forward(buffers_of(given.vec()), buffers_of(results), tape.data_ptr(), run->steps,
                          {.threads = torch_threads()});
    context->mark_non_differentiable(constants);
    context->set_materialize_grads(false);
    context->save_for_backward(concatenated({given.vec(), {tape}}));
    context->saved_data["run"] = c10::IValue::make_capsule(run);
    return results;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, Tensors given) {
    const auto run =
        c10::static_intrusive_pointer_cast<StageRun>(context->saved_data.at("run").toCapsule());
    Tensors inputs = context->get_saved_variables();
    const at::Tensor tape = inputs.back();
    inputs.pop_back();
    for (at::Tensor& gradient : given) {
      const bool is_plain = !gradient.defined() || is_plain_memory(gradient);
      gradient = resolved(is_plain ? gradient : gradient.to_dense().clone());
    }
    const bool has_any = std::ranges::any_of(given, &at::Tensor::defined);
    Tensors gradients =
        has_any ? stage_backward(*run, inputs, tape, given) : Tensors(inputs.size());
    gradients.emplace_back();  // for `run`
    return gradients;
  }
};

Tensors run_stages(const StagedGradient& gradient, const Tensors& inputs, const Tensors& given,
                   int64_t steps) {
  Tensors arrays = concatenated({inputs, given});
  for (const StagedGradient::Part& part : gradient.parts) {
    Tensors sources;
    for (const int source : part.sources) {
      sources.push_back(resolved(arrays[source]));
    }
    const auto run = c10::make_intrusive<StageRun>(part, steps, sources);
    arrays = concatenated({arrays, StageNode::apply(at::TensorList(sources), run)});
  }
  Tensors gradients(inputs.size());
  for (const auto& [input, place] : gradient.gradients) {
    gradients[input] = arrays[place];
  }
  return gradients;
}

}  // namespace

std::optional<Tensors> backward_in_stages(const CompiledTrace& compiled, const Tensors& inputs,
                                          const Tensors& given) {
  const auto is_complex = [](const at::Tensor& x) { return x.defined() && x.is_complex(); };
  if (compiled.device.is_cuda() || std::ranges::any_of(concatenated({inputs, given}), is_complex)) {
    return std::nullopt;
  }
  const StagedGradient* gradient = compiled.executable->staged_gradient(
      compiled.variant->key().wanted, which_are_defined(given));
  if (gradient == nullptr) {
    return std::nullopt;
  }
  Tensors gradients = run_stages(*gradient, compiled.for_kernel(inputs), given, compiled.steps);
  gradients.resize(inputs.size());
  return gradients;
}

}  // namespace loopfuse::detail
