#pragma once

#include "cuda/device.h"

namespace loopfuse {

/// A GPU as libtorch's CUDA build lends it. Its library is found at run time, so the adapter
/// compiles without CUDA's headers. Failures throw BuildError.
class TorchGpu {
 public:
  /// It stays open.
  static const TorchGpu& open(int ordinal);

  explicit TorchGpu(int ordinal);

  [[nodiscard]] const cuda::Device& device() const { return device_; }
  /// libtorch's current stream for this device.
  [[nodiscard]] cuda::Handle stream() const;
  /// This thread's handle, on that stream. The device must be libtorch's current one.
  [[nodiscard]] cuda::Handle cublas() const;

 private:
  int ordinal_;
  cuda::Library library_;
  cuda::Device device_;
};

}  // namespace loopfuse
