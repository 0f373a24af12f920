#pragma once

#include "runtime/resources.h"

// A GPU as libtorch's CUDA build lends it. Its library is found at run time, so the adapter
// compiles without CUDA's headers. Failures throw BuildError.
namespace loopfuse {

class Backend;

/// It stays open.
const Backend& torch_gpu(int ordinal);

/// libtorch's current stream, and this thread's cuBLAS handle. The device must be the current one.
GpuQueue torch_gpu_queue(int ordinal);

/// Whether libtorch's current stream is being captured as a CUDA graph.
bool is_capturing(int ordinal);

}  // namespace loopfuse
