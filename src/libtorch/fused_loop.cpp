#include "libtorch/fused_loop.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "ir/error.h"
#include "libtorch/first_run.h"
#include "libtorch/plain_loop.h"
#include "libtorch/staged_backward.h"

namespace loopfuse::detail {
namespace {

using torch::autograd::AutogradContext;

Tensors flipped(Tensors sequences) {
  for (at::Tensor& sequence : sequences) {
    sequence = sequence.flip(0);
  }
  return sequences;
}

/// What backward needs, beside the tensors that autograd saves.
struct Kept : torch::CustomClassHolder {
  explicit Kept(CompiledTrace compiled) : compiled(std::move(compiled)) {}

  void require_unedited_spares() const {
    for (size_t i = 0; i < spares.size(); ++i) {
      TORCH_CHECK(!spares[i].defined() || version_of(spares[i]) == spare_versions[i],
                  "an input of loopfuse::scan was modified by an inplace operation, but "
                  "differentiating its gradient needs the original");
    }
  }

  CompiledTrace compiled;
  // Only a second derivative reads these inputs, so editing them must not break the first.
  Tensors spares;
  std::vector<int64_t> spare_versions;
};

/// `inputs` has undefined tensors in the place of the spares.
Tensors gradients_of(const Kept& kept, Tensors inputs, const at::Tensor& tape,
                     const Tensors& given) {
  if (std::ranges::none_of(given, &at::Tensor::defined)) {
    return Tensors(inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = inputs[i].defined() ? inputs[i] : kept.spares[i];
  }
  const auto suits_kernel = [](const at::Tensor& gradient) {
    return !gradient.defined() || is_plain_memory(gradient);
  };
  if (std::ranges::all_of(given, suits_kernel)) {
    try {
      if (!c10::GradMode::is_enabled()) {
        prepare_backward(kept.compiled, inputs, which_are_defined(given));
        return kept.compiled.backward(inputs, tape, given);
      }
      kept.require_unedited_spares();
      if (std::optional<Tensors> gradients = backward_in_stages(kept.compiled, inputs, given)) {
        return *gradients;
      }
    } catch (const BuildError& error) {
      TORCH_WARN_ONCE("the backward of loopfuse::scan was not fused: ", error.what());
    }
  }
  kept.require_unedited_spares();
  return kept.compiled.backward_by_replay(inputs, given);
}

struct FusedScan : torch::autograd::Function<FusedScan> {
  static Tensors forward(AutogradContext* context, at::TensorList given,
                         const CompiledTrace& compiled) {
    const Tensors inputs = given.vec();
    prepare_forward(compiled, inputs);
    const at::Tensor tape = compiled.allocate_tape(inputs);
    Tensors results = compiled.forward(inputs, tape);

    const Flags& differentiable = compiled.variant->differentiable();
    Tensors constants;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!differentiable[i]) {
        constants.push_back(results[i]);
      }
    }
    context->mark_non_differentiable(constants);
    if (constants.size() == results.size()) {
      return results;
    }

    const Flags& needed = compiled.variant->needed_by_backward();
    const auto kept = c10::make_intrusive<Kept>(compiled);
    Tensors saved;
    for (size_t i = 0; i < inputs.size(); ++i) {
      saved.push_back(needed[i] ? inputs[i] : at::Tensor());
      kept->spares.push_back(needed[i] ? at::Tensor() : inputs[i]);
      kept->spare_versions.push_back(version_of(inputs[i]));
    }
    saved.push_back(tape);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    context->saved_data["kept"] = c10::IValue::make_capsule(kept);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& given) {
    const auto kept =
        c10::static_intrusive_pointer_cast<Kept>(context->saved_data.at("kept").toCapsule());
    Tensors saved = context->get_saved_variables();
    const at::Tensor tape = saved.back();
    saved.pop_back();
    Tensors gradients = gradients_of(*kept, std::move(saved), tape, given);
    gradients.emplace_back();  // for `compiled`
    return gradients;
  }
};

}  // namespace

StepResult run_fused(const CapturedLoop& loop, const Tensors& init, const Tensors& xs,
                     bool reverse) {
  // A copy of the first state, which a caller may well overwrite with the last before backward.
  const Tensors inputs = concatenated({copies_of(init), reverse ? flipped(xs) : xs, loop.captured});
  const Tensors results = FusedScan::apply(at::TensorList(inputs), loop.compiled);
  const auto first_output = results.begin() + std::ssize(init);
  const Tensors ys(first_output, results.end());
  return {Tensors(results.begin(), first_output), reverse ? flipped(ys) : ys};
}

}  // namespace loopfuse::detail
