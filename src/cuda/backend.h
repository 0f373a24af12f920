#pragma once

#include "cuda/device.h"
#include "runtime/backend.h"

namespace loopfuse::cuda {

/// Runs kernels on one GPU, in its memory. Runs queue their work and return.
class GpuBackend : public Backend {
 public:
  GpuBackend(const std::string& driver, const std::string& cublas, Nvrtc nvrtc, int ordinal)
      : device_(driver, cublas, std::move(nvrtc), ordinal) {}

  [[nodiscard]] const Device& device() const { return device_; }

  [[nodiscard]] bool is_gpu() const override { return true; }
  [[nodiscard]] std::unique_ptr<Kernel> make_kernel(Loop loop) const override;
  [[nodiscard]] Partition partition(const Footprint& footprint, int64_t steps, int64_t rows,
                                    const Resources& resources) const override;
  [[nodiscard]] std::shared_ptr<char> allocate(int64_t bytes,
                                               const Resources& resources) const override;

 private:
  Device device_;
};

/// The source that an H100 would get, for when there is no GPU to ask.
std::string example_source(const Loop& loop);

}  // namespace loopfuse::cuda
