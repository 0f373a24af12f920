#pragma once

#include "cuda/api.h"

namespace loopfuse::cuda {

/// NVIDIA's run-time compiler.
class Nvrtc {
 public:
  explicit Nvrtc(const std::string& path) : path_(path), api_{Library(path)} {}

  /// Machine code for an `architecture` such as 90, from the cache if it is there. Unlike PTX, it
  /// loads on a driver that is older than the compiler. Throws BuildError.
  [[nodiscard]] std::string cubin(const std::string& source, int architecture) const;

 private:
  void check(Status status) const;

  std::string path_;
  NvrtcApi api_;
};

}  // namespace loopfuse::cuda
