#pragma once

#include "api/loop_kernels.h"
#include "api/recent.h"
#include "lower/generalise.h"
#include "lower/split_step.h"

namespace loopfuse {

struct BoundKernels {
  std::shared_ptr<LoopKernels> kernels;
  Numbers numbers;  // for the last inputs of their loop
};

/// Remembers the steps of a loop. The first of each outline gets kernels for just its sizes and
/// numbers. Once a relative has shown what changes, the kernels take that as inputs.
class Relatives {
 public:
  /// Without `follows_sizes`, only numbers become inputs.
  explicit Relatives(bool follows_sizes = true) : follows_sizes_(follows_sizes) {}

  /// May be called from several threads at once.
  BoundKernels kernels_for(LoweredStep step, const Backend& backend);

 private:
  struct Family {
    void admit(const Numbers& numbers);

    std::vector<Numbers> members;  // the first, and each that showed a new difference
    Numbers latest;
    std::set<TensorAxis> row_axes;  // of any member
  };
  struct Attempt {
    std::shared_ptr<LoopKernels> kernels;  // null if the step could not be lowered
    int failed_call = -1;
  };

  BoundKernels for_family(const Family& family, const LoweredStep& step, const Fixed& fixed,
                          const Backend& backend);
  BoundKernels for_relatives(const std::vector<Numbers>& relatives, const LoweredStep& step,
                             Fixed fixed, const Backend& backend);
  Attempt attempt(const Recording& recording, const std::set<int>& hosted, const Backend& backend);

  static constexpr size_t kMostKept = 256;

  bool follows_sizes_;
  std::mutex mutex_;
  Recent<Family> families_{kMostKept};  // by outline
  Recent<Attempt> attempts_{kMostKept};
};

}  // namespace loopfuse
