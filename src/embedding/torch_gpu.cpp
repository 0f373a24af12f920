#include "embedding/torch_gpu.h"

#include "ir/error.h"

namespace loopfuse {
namespace {

// A symbol is also looked for in a library's dependencies, so this one leads to the very cuBLAS
// and NVRTC that libtorch uses.
constexpr const char* kTorchLibrary = "libtorch_cuda.so";

}  // namespace

const TorchGpu& TorchGpu::open(int ordinal) {
  static std::mutex mutex;
  static std::map<int, TorchGpu> gpus;
  const std::scoped_lock lock(mutex);
  return gpus.try_emplace(ordinal, ordinal).first->second;
}

TorchGpu::TorchGpu(int ordinal)
    : ordinal_(ordinal),
      library_(kTorchLibrary),
      device_("libcuda.so.1", kTorchLibrary, cuda::Nvrtc(kTorchLibrary), ordinal) {}

cuda::Handle TorchGpu::stream() const {
  auto* const get = library_.find<int32_t(int32_t, void**)>("aoti_torch_get_current_cuda_stream");
  cuda::Handle stream = nullptr;
  if (get(ordinal_, &stream) != 0) {
    throw BuildError("libtorch could not name its CUDA stream");
  }
  return stream;
}

cuda::Handle TorchGpu::cublas() const {
  auto* const get = library_.find<int32_t(void**)>("torch_get_current_cuda_blas_handle");
  cuda::Handle handle = nullptr;
  if (get(&handle) != 0) {
    throw BuildError("libtorch could not start cuBLAS");
  }
  return handle;
}

}  // namespace loopfuse
