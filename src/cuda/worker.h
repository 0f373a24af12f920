#pragma once

#include <optional>

#include "cuda/module.h"
#include "cuda/replay.h"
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
  [[nodiscard]] bool is_staged(const Slot& slot) const override;

  [[nodiscard]] bool needs_memory(const Slot& slot) const;
  void allocate();
  void clear_totals();
  [[nodiscard]] Arguments arguments(int64_t steps, int64_t rows, const GpuQueue& queue);
  void queue_chunk(int64_t steps, const GpuQueue& queue);

  const Module& module_;
  const DeviceSchedule& plan_;
  const Device& device_;
  Device::Scope scope_;
  const GpuQueue& queue_;
  bool replays_;  // whether whole chunks run as a CUDA graph
  std::optional<Replay> replay_;
  unsigned long long* arrivals_ = nullptr;
  lf::Fault* fault_ = nullptr;
};

}  // namespace loopfuse::cuda
