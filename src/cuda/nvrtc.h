#pragma once

#include "cuda/api.h"

namespace loopfuse::cuda {

/// NVIDIA's run-time compiler.
class Nvrtc {
 public:
  explicit Nvrtc(const std::string& path) : path_(path), api_{Library(path)} {}

  /// What the driver loads for an `architecture` such as 90, from the cache if it is there. That is
  /// machine code where possible, which loads on a driver that is older than the compiler too. For
  /// a GPU of a later generation than NVRTC knows, it is PTX. Throws BuildError.
  [[nodiscard]] std::string image(const std::string& source, int architecture) const;

 private:
  void check(Status status) const;
  [[nodiscard]] int latest_known_up_to(int architecture) const;

  std::string path_;
  NvrtcApi api_;
};

}  // namespace loopfuse::cuda
