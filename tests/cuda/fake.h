#pragma once

#include <cuda.h>

#include <functional>
#include <string_view>

// What the fake driver, NVRTC and cuBLAS share. They define NVIDIA's own prototypes, and refuse the
// arguments that the real ones document as errors. Device memory is ordinary memory.

struct CUstream_st {};

/// Stands for PyTorch's current stream.
extern "C" CUstream fake_stream();

namespace fake {

/// Adds one to a count that tests can read.
void count(const char* name);

/// Whether the test has set FAKE_CUDA_FAULT to `name`.
bool has_fault(std::string_view name);

/// Runs work at once. Any stream but the lent one is refused.
CUresult enqueue(CUstream stream, const std::function<CUresult()>& work);

}  // namespace fake
