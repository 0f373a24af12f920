#pragma once

#include <cuda.h>

#include <functional>
#include <string_view>
#include <vector>

// What the fake driver, NVRTC and cuBLAS share. They define NVIDIA's own prototypes, and refuse the
// arguments that the real ones document as errors. Device memory is ordinary memory.

struct CUgraph_st {
  std::vector<std::function<CUresult()>> nodes;
};

struct CUstream_st {
  CUgraph capture = nullptr;
};

/// Stands for PyTorch's current stream.
extern "C" CUstream fake_stream();

namespace fake {

/// Adds one to a count that tests can read.
void count(const char* name);

/// Whether the test has set FAKE_CUDA_FAULT to `name`.
bool has_fault(std::string_view name);

/// Runs work at once, or adds it to the graph that the stream is capturing. The default stream is
/// refused.
CUresult enqueue(CUstream stream, const std::function<CUresult()>& work);

}  // namespace fake
