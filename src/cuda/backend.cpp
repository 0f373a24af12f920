#include "cuda/backend.h"

#include "cuda/gemm.h"
#include "cuda/worker.h"
#include "emit/emit_device.h"
#include "pipeline.h"

namespace loopfuse::cuda {
namespace {

class GpuKernel : public Kernel {
 public:
  GpuKernel(const Loop& loop, const Device& device)
      : Kernel(make_schedule(device_loop(loop), Dialect::Cuda)),
        device_(device),
        plan_(schedule_for_device(schedule(), device.limits(), suits_cublas)) {}

  std::string source() const override { return emit_device(schedule(), plan_); }

  void build() const override {
    const std::scoped_lock lock(mutex_);
    if (!module_) {
      module_ = std::make_unique<Module>(plan_, source(), device_);
    }
  }

  std::unique_ptr<Execution> start(const Assignment& assignment) const override {
    build();
    return std::make_unique<GpuWorker>(schedule(), *module_, assignment);
  }

 private:
  const Device& device_;
  DeviceSchedule plan_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Module> module_;
};

}  // namespace

std::unique_ptr<Kernel> GpuBackend::make_kernel(Loop loop) const {
  return std::make_unique<GpuKernel>(loop, device_);
}

Partition GpuBackend::partition(const Footprint& /*footprint*/, int64_t steps, int64_t rows,
                                const Resources& /*resources*/) const {
  return {.rows = rows, .block_rows = rows, .chunk_steps = steps};
}

std::shared_ptr<char> GpuBackend::allocate(int64_t bytes, const Resources& resources) const {
  return {resources.queue.allocate(bytes), [](char* /*owned_by_the_front_end*/) {}};
}

std::string example_source(const Loop& loop) {
  constexpr DeviceLimits kH100{.shared_bytes = 227 << 10, .processors = 132};
  const Schedule schedule = make_schedule(device_loop(loop), Dialect::Cuda);
  return emit_device(schedule, schedule_for_device(schedule, kH100, suits_cublas));
}

}  // namespace loopfuse::cuda
