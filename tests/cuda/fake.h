#pragma once

#include <cuda.h>

#include <functional>
#include <string_view>

// What the fake driver, NVRTC and cuBLAS share. They define NVIDIA's own prototypes, and refuse the
// arguments that the real ones document as errors. Device memory is ordinary memory.
namespace fake {

/// Whether the test has set FAKE_CUDA_FAULT to `name`.
bool has_fault(std::string_view name);

/// Puts work on a stream. There is one stream, and it is not the default one.
CUresult enqueue(CUstream stream, const std::function<CUresult()>& work);

}  // namespace fake
