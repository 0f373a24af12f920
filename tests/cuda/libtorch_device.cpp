// Gives PyTorch's CPU build a `cuda` device whose memory is the host's. Its ops run on the CPU, and
// refuse mixed devices as a GPU's do. It must be loaded before PyTorch looks for CUDA.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <set>

// What a real GPU would have done, for host_device.py.
extern "C" {
int device_waits = 0;    // the host would have waited for the work that is queued
int device_asserts = 0;  // a kernel would have failed, and the process lost the GPU
}

namespace at {
namespace {

const Device kGpu(kCUDA, 0);

struct OneDevice : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device /*device*/) const override { return kGpu; }
  Stream getStream(Device /*device*/) const noexcept override {
    return Stream(Stream::DEFAULT, kGpu);
  }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void** /*event*/, const Stream& /*stream*/, DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const Stream& /*stream*/) const override {}
};

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*unused*/) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*device*/) const override { return false; }
  Generator getNewGenerator(DeviceIndex /*device*/) const override {
    return detail::createCPUGenerator();
  }
};

/// The same memory, as a tensor on `device`.
Tensor relabelled(const Tensor& tensor, Device device) {
  auto* owner = new Storage(tensor.storage());
  const auto release = [](void* storage) { delete static_cast<Storage*>(storage); };
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(),
                  DataPtr(owner->mutable_data(), owner, release, device), c10::GetAllocator(kCPU),
                  /*resizable=*/true);
  const DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor result = detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

/// `check` sees each tensor first.
IValue relabelled(const IValue& value, Device device,
                  const std::function<void(const Tensor&)>& check) {
  if (value.isList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      list.set(i, relabelled(list.get(i), device, check));
    }
    return list;
  }
  if (value.isTensor() && value.toTensor().defined()) {
    check(value.toTensor());
    return relabelled(value.toTensor(), device);
  }
  return value.isDevice() ? device : value;
}

bool may_be_on_cpu(const std::string& op, const c10::Argument& parameter, const Tensor& tensor) {
  static const std::set<std::string> kTakeNumbers = {"aten::add",
                                                     "aten::sub",
                                                     "aten::mul",
                                                     "aten::div",
                                                     "aten::where",
                                                     "aten::fill_",
                                                     "aten::eq",
                                                     "aten::ne",
                                                     "aten::lt",
                                                     "aten::le",
                                                     "aten::gt",
                                                     "aten::ge",
                                                     "aten::remainder",
                                                     "aten::floor_divide",
                                                     "aten::masked_fill_",
                                                     "aten::fmod",
                                                     "aten::_index_put_impl_"};
  return op == "aten::copy_" || parameter.name() == "indices" ||
         (tensor.dim() == 0 && kTakeNumbers.contains(op));
}

void follow_resize(const Tensor& target, const Tensor& result) {
  if (target.sizes() != result.sizes()) {
    target.unsafeGetTensorImpl()->set_storage_keep_dtype(result.storage());
    target.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
  }
}

bool waits(const std::string& op, ArrayRef<IValue> arguments) {
  if (op == "aten::copy_") {
    const bool is_from_gpu = arguments[1].toTensor().is_cuda();
    const bool crosses = arguments[0].toTensor().is_cuda() != is_from_gpu;
    return crosses && (is_from_gpu || !arguments[2].toBool());
  }
  if (op == "aten::index" || op == "aten::_index_put_impl_") {
    return std::ranges::any_of(arguments[1].toListRef(), [](const IValue& index) {
      const bool is_given = index.isTensor() && index.toTensor().defined();
      return is_given && (index.toTensor().is_cpu() || index.toTensor().scalar_type() == kBool);
    });
  }
  return op == "aten::_local_scalar_dense" || op == "aten::nonzero" || op == "aten::equal" ||
         op == "aten::masked_select";
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  device_waits += waits(schema.name(), ArrayRef<IValue>(*stack).slice(first)) ? 1 : 0;
  std::vector<Tensor> targets;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    IValue& argument = (*stack)[first + i];
    if (parameter.alias_info() != nullptr && parameter.alias_info()->isWrite()) {
      targets.push_back(argument.toTensor());
    }
    argument = relabelled(argument, kCPU, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_cuda() || may_be_on_cpu(schema.name(), parameter, tensor),
                  "Expected all tensors to be on the same device, in ", schema.name());
    });
  }
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error&) {
    ++device_asserts;
    throw;
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    IValue& result = (*stack)[first + i];
    result = relabelled(result, kGpu, [](const Tensor& /*tensor*/) {});
    if (i < targets.size()) {
      follow_resize(targets[i], result.toTensor());
      result = targets[i];
    }
  }
}

}  // namespace

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, OneDevice);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace at
