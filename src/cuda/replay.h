#pragma once

#include <memory>

#include "cuda/device.h"

namespace loopfuse::cuda {

/// Work captured as a CUDA graph, which queues it again in one call. Its addresses are fixed.
class Replay {
 public:
  /// `work` must put everything on the queue that it is given. Nothing runs yet.
  Replay(const Device& device, const GpuQueue& queue,
         const std::function<void(const GpuQueue&)>& work);

  /// False if the front end is itself capturing the queue: one graph cannot launch another.
  static bool is_possible(const Device& device, const GpuQueue& queue);

  void launch() const;

 private:
  using Owner = std::unique_ptr<void, Status (*)(Handle)>;

  [[nodiscard]] GpuQueue prepare_capture(char* workspace) const;

  const Device& device_;
  const GpuQueue& queue_;
  Owner executable_;  // the driver frees it once it has run
};

}  // namespace loopfuse::cuda
