// What libtorch's CUDA library lends, as torch/csrc/stable/c/shim.h declares it.

#include <cublas_v2.h>

#include "fake.h"

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** ret_stream) {
  *ret_stream = fake_stream();
  return device_index == 0 ? 0 : 1;
}

extern "C" int32_t torch_get_current_cuda_blas_handle(void** ret_handle) {
  thread_local cublasHandle_t handle = nullptr;
  if (handle == nullptr) {
    cublasCreate(&handle);
  }
  *ret_handle = handle;
  return cublasSetStream(handle, fake_stream());
}
