#pragma once

#include "codegen/emit_device.h"
#include "cuda/device.h"
#include "kernels/device_abi.h"

namespace loopfuse::cuda {

/// A loop, scheduled, built and loaded for one device.
class Module {
 public:
  Module(const Loop& loop, const Device& device);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const DeviceCode& code() const { return code_; }
  /// Whether the recurrence of so many rows runs as `code().cooperative`.
  [[nodiscard]] bool cooperates(int64_t rows) const;
  [[nodiscard]] bool launches_each_step(int64_t rows) const {
    return code_.recurrence == Recurrence::General && !cooperates(rows);
  }

  /// Queues a task. `arrays` has an entry for each slot.
  void launch(const DeviceTask& task, const lf::Launch& launch, std::span<const lf::Array> arrays,
              const Queue& queue) const;
  void launch(lf::Copy copy, const Queue& queue) const;

 private:
  struct Grid {
    int64_t blocks;
    int64_t threads;
    int64_t shared_bytes;
  };

  [[nodiscard]] bool is_resident(const DeviceTask& task) const;
  void reserve_shared_memory(const DeviceTask& task);
  [[nodiscard]] bool fits_on_every_processor(const DeviceTask& task) const;
  [[nodiscard]] Grid grid_for(int64_t threads) const;
  void start(const std::string& kernel, Grid grid, void* parameter, const Queue& queue) const;

  Schedule schedule_;
  const Device& device_;
  DeviceCode code_;
  std::map<std::string, Handle> kernels_;
  bool can_cooperate_ = false;
};

}  // namespace loopfuse::cuda
