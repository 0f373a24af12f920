#include "libtorch/compiled_trace.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/stable/c/shim.h>

#include "api/torch_gpu.h"
#include "ir/error.h"
#include "libtorch/host_runner.h"
#include "libtorch/plain_loop.h"

namespace loopfuse::detail {
namespace {

/// libtorch reuses GPU memory only on the stream that it came from, so `memory` may be dropped as
/// soon as the work is queued.
Resources resources_for(const CompiledTrace& compiled, Tensors& memory) {
  const auto open = [&compiled](const HostRequest& request) {
    return open_host_call(*compiled.trace, compiled.device, request);
  };
  if (!compiled.device.is_cuda()) {
    return {.threads = torch_threads(), .open_host_call = open};
  }
  GpuQueue queue = torch_gpu_queue(compiled.device.index());
  queue.allocate = [&compiled, &memory](int64_t bytes) {
    memory.push_back(at::empty({bytes}, at::TensorOptions(compiled.device).dtype(at::kByte)));
    return static_cast<char*>(memory.back().data_ptr());
  };
  return {.queue = queue, .open_host_call = open};
}

at::Tensor converted(const at::Tensor& tensor, at::Device device, at::ScalarType dtype) {
  const bool is_so = tensor.device() == device && tensor.scalar_type() == dtype;
  return is_so ? tensor : tensor.to(device, dtype);
}

}  // namespace

Tensors CompiledTrace::for_kernel(Tensors tensors) const {
  for (at::Tensor& tensor : tensors) {
    tensor = resolved(converted(tensor, device, kernel_dtype(tensor.scalar_type())));
  }
  const std::set<int> sizes = executable->size_inputs();
  for (const Number& number : executable->numbers()) {
    const at::Device place = sizes.contains(std::ssize(tensors)) ? at::kCPU : device;
    const auto as_tensor = [&]<class T>(T value) {
      return at::scalar_tensor(value, at::TensorOptions(place).dtype<T>());
    };
    tensors.push_back(std::visit(as_tensor, number));
  }
  return tensors;
}

at::Tensor CompiledTrace::allocate_tape(const Tensors& inputs) const {
  const Tensors sources = executable->numbers().empty() ? Tensors() : for_kernel(inputs);
  const int64_t bytes = variant->tape_bytes(steps, buffers_of(sources));
  return at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte));
}

Tensors CompiledTrace::forward(const Tensors& inputs, const at::Tensor& tape) const {
  RECORD_FUNCTION("loopfuse::scan", std::vector<c10::IValue>());
  const c10::DeviceGuard on_device(device);
  const Recording& recording = trace->recording;
  Tensors results;
  std::vector<at::ScalarType> dtypes;
  const auto add_result = [&](const RecordedTensor& tensor, Shape leading) {
    leading.insert(leading.end(), tensor.shape.begin(), tensor.shape.end());
    dtypes.push_back(c10::getStringToDtypeMap().at(tensor.dtype));
    results.push_back(at::empty(leading, tape.options().dtype(kernel_dtype(dtypes.back()))));
  };
  for (size_t i = 0; i < trace->count(Role::Carry); ++i) {
    add_result(recording.tensors[recording.inputs[i].tensor], {});
  }
  for (const int output : recording.outputs) {
    add_result(recording.tensors[output], {steps});
  }
  const Tensors sources = for_kernel(inputs);
  Tensors memory;
  try {
    variant->forward(buffers_of(sources), buffers_of(results), tape.data_ptr(), steps,
                     resources_for(*this, memory));
  } catch (const KernelFault& fault) {
    // libtorch's own error names the op and the value.
    std::ignore = replay(inputs);
    expect(fault.fault() == lf::Fault::SingularMatrix, "libtorch does not share a kernel's fault");
    throw BuildError(fault.what());  // the matrix was only nearly singular, so libtorch goes on
  }
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = converted(results[i], device, dtypes[i]);
  }
  return results;
}

Tensors CompiledTrace::backward(const Tensors& inputs, const at::Tensor& tape,
                                const Tensors& given) const {
  const c10::DeviceGuard on_device(device);
  const std::vector<int> differentiated =
      variant->prepare_backward(which_are_defined(given), {}, steps, {}).inputs;
  const Tensors sources = for_kernel(inputs);
  Tensors targets;
  for (const int input : differentiated) {
    targets.push_back(at::empty_like(sources[input]));
  }
  Tensors cotangents = given;
  std::ranges::transform(given, cotangents.begin(), resolved);
  Tensors memory;
  variant->backward(buffers_of(sources), buffers_of(cotangents), buffers_of(targets),
                    tape.data_ptr(), steps, resources_for(*this, memory));
  Tensors gradients(inputs.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& input = inputs[differentiated[i]];
    gradients[differentiated[i]] = converted(targets[i], input.device(), input.scalar_type());
  }
  return gradients;
}

Tensors CompiledTrace::replay(const Tensors& inputs) const {
  // Backward may be called under autocast, though the step was not recorded under it.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto xs = inputs.begin() + trace->count(Role::Carry);
  const auto captured = xs + trace->count(Role::Sequence);
  PlainLoop loop(Tensors(inputs.begin(), xs), Tensors(xs, captured), steps, /*reverse=*/false);
  const auto [state, ys] = loop.finish(trace->as_step(Tensors(captured, inputs.end())));
  return concatenated({state, ys});
}

Tensors CompiledTrace::backward_by_replay(Tensors inputs, const Tensors& given) const {
  const bool create_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode grad_mode(true);
  Tensors leaves;
  std::vector<size_t> positions;
  for (size_t i = 0; i < inputs.size(); ++i) {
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

Threads torch_threads() {
  return {torch_parallel_for, at::in_parallel_region() ? 1 : at::get_num_threads()};
}

std::vector<bool> which_are_defined(const Tensors& tensors) {
  std::vector<bool> flags;
  for (const at::Tensor& tensor : tensors) {
    flags.push_back(tensor.defined());
  }
  return flags;
}

Tensors concatenated(std::initializer_list<Tensors> parts) {
  Tensors all;
  for (const Tensors& part : parts) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

}  // namespace loopfuse::detail
