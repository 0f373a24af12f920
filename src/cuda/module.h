#pragma once

#include "cuda/device.h"
#include "kernels/device_abi.h"

namespace loopfuse::cuda {

/// The arguments of a launch. `arrays` has an entry for each slot.
struct Arguments {
  lf::Launch header;
  std::span<const lf::Array> arrays;
  const Resizer& resize;  // to the largest sizes of the run
  const GpuQueue& queue;
  std::function<void(int number, lf::Range steps)> call_host;
};

/// The kernels of one schedule, built and loaded for one device. Its methods queue work.
class Module {
 public:
  Module(const DeviceSchedule& plan, const std::string& source, const Device& device);

  [[nodiscard]] const DeviceSchedule& plan() const { return plan_; }
  [[nodiscard]] const Device& device() const { return device_; }

  void launch(const DeviceTasks& tasks, const Arguments& arguments) const;
  void launch_recurrence(Arguments arguments) const;
  void launch(lf::Copy copy, const GpuQueue& queue) const;
  void launch(lf::Upload upload, const GpuQueue& queue) const;
  void clear(void* data, int64_t bytes, const GpuQueue& queue) const;

 private:
  struct Grid {
    int64_t blocks;
    int64_t threads;
    int64_t shared_bytes;
  };

  [[nodiscard]] Handle kernel(const std::string& name) const;
  [[nodiscard]] bool prepare(const Residence& residence) const;
  void launch(const DeviceTask& task, const Arguments& arguments) const;
  void launch_crews(const Residence& residence, const Arguments& arguments) const;
  [[nodiscard]] Grid grid_for(int64_t threads, int64_t largest_block = kBlockThreads) const;
  [[nodiscard]] std::vector<char> frame_of(const Arguments& arguments) const;
  void start(const std::string& name, Grid grid, void* parameter, const GpuQueue& queue) const;

  const DeviceSchedule& plan_;
  const Device& device_;
  Handle module_;
  bool can_reside_ = false;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Handle> kernels_;
};

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace loopfuse::cuda
