#pragma once

#include <cstdint>
#include <map>
#include <mutex>

#include "cuda/nvrtc.h"
#include "runtime/resources.h"
#include "schedule/device_schedule.h"

namespace loopfuse::cuda {

/// One GPU, in the primary context, which is PyTorch's too. Failures throw BuildError, so that
/// front ends fall back.
class Device {
 public:
  /// `cublas` must be the copy that the queues' handles come from.
  Device(const std::string& driver, const std::string& cublas, Nvrtc nvrtc, int ordinal);

  /// Makes the device current while it lives: autograd's threads may have no context yet.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Device& device_;
  };

  [[nodiscard]] const DriverApi& driver() const { return driver_; }
  [[nodiscard]] const CublasApi& cublas() const { return cublas_; }
  [[nodiscard]] int attribute(int which) const;
  [[nodiscard]] const DeviceLimits& limits() const { return limits_; }
  void check(Status status, const char* action) const;

  /// Whether the front end is capturing a CUDA graph on it. Nothing may then wait for it.
  [[nodiscard]] bool is_capturing(Handle stream) const;

  /// The module that `source` builds to. It stays loaded.
  Handle module(const std::string& source) const;

 private:
  DriverApi driver_;
  CublasApi cublas_;
  Nvrtc nvrtc_;
  int device_ = 0;
  Handle context_ = nullptr;
  DeviceLimits limits_{};
  mutable std::mutex mutex_;
  mutable std::map<std::string, Handle> modules_;  // by the hash of their source
};

}  // namespace loopfuse::cuda
