#include "libtorch/fused_loop.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>

#include "ir/error.h"
#include "libtorch/plain_loop.h"

namespace loopfuse::detail {
namespace {

using torch::autograd::AutogradContext;

CompiledStep::Threads torch_threads() {
  return {torch_parallel_for, at::in_parallel_region() ? 1 : at::get_num_threads()};
}

CompiledStep::Arrays arrays_of(const Tensors& tensors) {
  CompiledStep::Arrays arrays(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      arrays[i] = {tensors[i].data_ptr(), tensors[i].strides().vec()};
    }
  }
  return arrays;
}

Tensors flipped(Tensors sequences) {
  for (at::Tensor& sequence : sequences) {
    sequence = sequence.flip(0);
  }
  return sequences;
}

/// Kernels hold every integer as int64.
at::ScalarType kernel_dtype(at::ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/false) ? at::kLong : dtype;
}

Tensors in_kernel_dtypes(Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.scalar_type() != kernel_dtype(tensor.scalar_type())) {
      tensor = tensor.to(kernel_dtype(tensor.scalar_type()));
    }
  }
  return tensors;
}

/// One run of a kernel. Its inputs are the trace's; its results are the last state, then the
/// stacked outputs.
struct Launch : torch::CustomClassHolder {
  Launch(CompiledStep step, Trace trace, int64_t steps)
      : step(std::move(step)), trace(std::move(trace)), steps(steps) {}

  /// The results from libtorch, step by step.
  [[nodiscard]] Tensors replay(const Tensors& inputs) const {
    const auto xs = inputs.begin() + trace.count(Role::Carry);
    const auto captured = xs + trace.count(Role::Sequence);
    PlainLoop loop(Tensors(inputs.begin(), xs), Tensors(xs, captured), steps, /*reverse=*/false);
    const auto [state, ys] = loop.finish(trace.as_step(Tensors(captured, inputs.end())));
    return concatenated({state, ys});
  }

  [[nodiscard]] Tensors forward(const Tensors& inputs, const at::Tensor& tape) const {
    RECORD_FUNCTION("loopfuse::scan", std::vector<c10::IValue>());
    const Recording& recording = trace.recording;
    Tensors results;
    std::vector<at::ScalarType> dtypes;
    const auto allocate = [&](const RecordedTensor& tensor, Shape leading) {
      leading.insert(leading.end(), tensor.shape.begin(), tensor.shape.end());
      dtypes.push_back(c10::getStringToDtypeMap().at(tensor.dtype));
      results.push_back(at::empty(leading, kernel_dtype(dtypes.back())));
    };
    for (size_t i = 0; i < trace.count(Role::Carry); ++i) {
      allocate(recording.tensors[recording.inputs[i].tensor], {});
    }
    for (const int output : recording.outputs) {
      allocate(recording.tensors[output], {steps});
    }
    const Tensors sources = in_kernel_dtypes(inputs);
    if (!step.forward(arrays_of(sources), arrays_of(results), tape.data_ptr(), steps,
                      torch_threads())) {
      // libtorch's own error names the op and the value.
      std::ignore = replay(inputs);
      throw InternalError("a kernel reported a fault that libtorch does not");
    }
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = results[i].to(dtypes[i]);
    }
    return results;
  }

  /// Slow, but differentiable again.
  [[nodiscard]] Tensors backward_by_replay(Tensors inputs, const Tensors& given) const {
    const bool create_graph = c10::GradMode::is_enabled();
    const c10::AutoGradMode grad_mode(true);
    Tensors leaves;
    std::vector<size_t> positions;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined()) {
        inputs[i] = spares[i];
        TORCH_CHECK(version_of(spares[i]) == spare_versions[i],
                    "an input of loopfuse::scan was modified by an inplace operation, but "
                    "differentiating its gradient needs the original");
      }
      if (inputs[i].requires_grad()) {
        // A view of each, or an input that depends on another would be counted twice.
        inputs[i] = inputs[i].view_as(inputs[i]);
        leaves.push_back(inputs[i]);
        positions.push_back(i);
      }
    }
    const Tensors results = replay(inputs);
    Tensors roots;
    Tensors cotangents;
    for (size_t i = 0; i < results.size(); ++i) {
      if (given[i].defined() && results[i].requires_grad()) {
        roots.push_back(results[i]);
        cotangents.push_back(given[i]);
      }
    }
    Tensors gradients(inputs.size());
    if (!roots.empty()) {
      const Tensors found = torch::autograd::grad(roots, leaves, cotangents, create_graph,
                                                  create_graph, /*allow_unused=*/true);
      for (size_t i = 0; i < found.size(); ++i) {
        gradients[positions[i]] = found[i];
      }
    }
    return gradients;
  }

  /// `saved` holds the inputs that the kernel needs, and undefined tensors for the rest.
  [[nodiscard]] Tensors backward(const Tensors& saved, const at::Tensor& tape,
                                 const Tensors& given) const {
    Tensors gradients(saved.size());
    std::vector<bool> is_given;
    bool kernel_suffices = !c10::GradMode::is_enabled();
    for (const at::Tensor& gradient : given) {
      is_given.push_back(gradient.defined());
      kernel_suffices &= !gradient.defined() || is_plain_memory(gradient);
    }
    if (std::ranges::none_of(given, &at::Tensor::defined)) {
      return gradients;
    }
    if (!kernel_suffices) {
      return backward_by_replay(saved, given);
    }
    std::vector<int> differentiated;
    try {
      differentiated = step.build_backward(is_given);
    } catch (const BuildError& error) {
      TORCH_WARN_ONCE("the backward of loopfuse::scan was not fused: ", error.what());
      return backward_by_replay(saved, given);
    }
    Tensors targets;
    for (const int input : differentiated) {
      gradients[input] = at::empty_like(saved[input].defined() ? saved[input] : spares[input]);
      targets.push_back(gradients[input]);
    }
    const Tensors sources = in_kernel_dtypes(saved);
    step.backward(arrays_of(sources), arrays_of(given), arrays_of(targets), tape.data_ptr(), steps,
                  torch_threads());
    return gradients;
  }

  CompiledStep step;
  Trace trace;
  int64_t steps;
  // Only a second derivative reads these inputs, so editing them must not break the first.
  Tensors spares;
  std::vector<int64_t> spare_versions;
};

struct FusedScan : torch::autograd::Function<FusedScan> {
  static Tensors forward(AutogradContext* context, at::TensorList given,
                         const c10::intrusive_ptr<Launch>& launch) {
    const Tensors inputs = given.vec();
    const at::Tensor tape = at::empty({launch->step.tape_bytes(launch->steps)}, at::kByte);
    Tensors results = launch->forward(inputs, tape);

    const std::vector<bool> differentiable = launch->step.differentiable();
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

    const std::vector<bool> needed = launch->step.needed_by_backward();
    Tensors saved;
    for (size_t i = 0; i < inputs.size(); ++i) {
      saved.push_back(needed[i] ? inputs[i] : at::Tensor());
      launch->spares.push_back(needed[i] ? at::Tensor() : inputs[i]);
      launch->spare_versions.push_back(version_of(inputs[i]));
    }
    saved.push_back(tape);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    context->saved_data["launch"] = c10::IValue::make_capsule(launch);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& given) {
    const auto launch =
        c10::static_intrusive_pointer_cast<Launch>(context->saved_data.at("launch").toCapsule());
    Tensors saved = context->get_saved_variables();
    const at::Tensor tape = saved.back();
    saved.pop_back();
    Tensors gradients = launch->backward(saved, tape, given);
    gradients.emplace_back();  // for `launch`
    return gradients;
  }
};

}  // namespace

StepResult run_fused(FusedLoop loop, const Tensors& init, const Tensors& xs, int64_t steps,
                     bool reverse) {
  // A copy of the first state, which a caller may well overwrite with the last before backward.
  const Tensors inputs = concatenated({copies_of(init), reverse ? flipped(xs) : xs, loop.captured});
  const auto launch =
      c10::make_intrusive<Launch>(std::move(loop.step), std::move(loop.trace), steps);
  const Tensors results = FusedScan::apply(at::TensorList(inputs), launch);
  const auto first_output = results.begin() + std::ssize(init);
  const Tensors ys(first_output, results.end());
  return {Tensors(results.begin(), first_output), reverse ? flipped(ys) : ys};
}

Tensors concatenated(std::initializer_list<Tensors> parts) {
  Tensors all;
  for (const Tensors& part : parts) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

}  // namespace loopfuse::detail
