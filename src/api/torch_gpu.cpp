#include "api/torch_gpu.h"

#include "cuda/backend.h"
#include "ir/error.h"

namespace loopfuse {
namespace {

// A symbol is also looked for in a library's dependencies, so this one leads to the very cuBLAS
// that libtorch uses. It does not link NVRTC, but the second one, which lies beside it, does.
constexpr const char* kTorchLibrary = "libtorch_cuda.so";
constexpr const char* kTorchNvrtc = "libcaffe2_nvrtc.so";
constexpr const char* kCurrentStream = "aoti_torch_get_current_cuda_stream";

const cuda::Library& torch_library() {
  static const cuda::Library library(kTorchLibrary);
  return library;
}

const cuda::GpuBackend& open(int ordinal) {
  static std::mutex mutex;
  static std::map<int, cuda::GpuBackend> gpus;
  const std::scoped_lock lock(mutex);
  if (!gpus.contains(ordinal)) {
    const cuda::Nvrtc nvrtc(torch_library().file_of(kCurrentStream).replace_filename(kTorchNvrtc));
    gpus.try_emplace(ordinal, "libcuda.so.1", kTorchLibrary, nvrtc, ordinal);
  }
  return gpus.at(ordinal);
}

void* current_stream(int ordinal) {
  auto* const get = torch_library().find<int32_t(int32_t, void**)>(kCurrentStream);
  void* stream = nullptr;
  if (get(ordinal, &stream) != 0) {
    throw BuildError("libtorch could not name its CUDA stream");
  }
  return stream;
}

}  // namespace

const Backend& torch_gpu(int ordinal) { return open(ordinal); }

GpuQueue torch_gpu_queue(int ordinal) {
  GpuQueue queue{.stream = current_stream(ordinal)};
  auto* const get = torch_library().find<int32_t(void**)>("torch_get_current_cuda_blas_handle");
  if (get(&queue.cublas) != 0) {
    throw BuildError("libtorch could not start cuBLAS");
  }
  return queue;
}

bool is_capturing(int ordinal) {
  const cuda::Device& device = open(ordinal).device();
  const cuda::Device::Scope scope(device);
  return device.is_capturing(current_stream(ordinal));
}

}  // namespace loopfuse
