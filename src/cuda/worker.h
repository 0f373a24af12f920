#pragma once

#include "cuda/module.h"
#include "runtime/backend.h"

namespace loopfuse::cuda {

/// A run on a GPU, which is its own one worker: it queues the work of all rows at once.
class GpuWorker final : public Execution, public Worker {
 public:
  GpuWorker(const Schedule& schedule, const Module& module, const Assignment& assignment);

  Worker& worker(int64_t /*index*/) override { return *this; }
  /// Waits for the device only if the loop checks indices, divisors or matrices.
  void finish() override;

 private:
  void run_for_rows(Phase phase) override;
  void run_chunk(int64_t steps) override;
  void perform(const StridedCopy& copy) const override;
  [[nodiscard]] bool is_staged(size_t index) const override;

  [[nodiscard]] bool needs_memory(size_t index) const;
  void upload(const StridedCopy& sizes) const;
  void allocate();
  void clear_totals();
  [[nodiscard]] Arguments arguments(int64_t steps, int64_t rows);

  const Module& module_;
  const DeviceSchedule& plan_;
  const Device& device_;
  Device::Scope scope_;
  const GpuQueue& queue_;
  lf::Arrivals* arrivals_ = nullptr;
  lf::Fault* fault_ = nullptr;
};

}  // namespace loopfuse::cuda
