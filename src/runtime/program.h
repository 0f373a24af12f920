#pragma once

#include <map>
#include <mutex>

#include "pipeline.h"
#include "runtime/backend.h"

namespace loopfuse {

/// Arrays that lie one after another in a block of memory, each as [entries][rows][bytes].
struct TapeFormat {
  Ints row_bytes;  // of each array
  int64_t entries;
  int64_t rows;

  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] std::vector<Layout> at(char* data) const;
};

/// A loop's forward kernel and its backward kernels, for one choice of inputs that need gradients.
/// Methods may be called from several threads at once.
class Program {
 public:
  /// With `low_memory` the tape holds only the carries of every √T-th step, and backward
  /// recomputes the steps between. That is also done unasked where it is quicker.
  Program(const Backend& backend, const Loop& lowered, const PortSet& wanted, bool low_memory,
          int64_t given_rows = 0);

  struct Gradient {
    std::unique_ptr<Kernel> kernel;
    std::vector<int> differentiated;  // the inputs that it gives a gradient for
    std::vector<int> flagged;         // those of them that a gradient may not reach
  };

  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] const Prepared& prepared() const { return prepared_; }
  [[nodiscard]] const Kernel& kernel() const { return *forward_; }
  /// The backward for when just the `given` outputs have a gradient.
  const Gradient& gradient(const Given& given) const;

  /// Which outputs depend on a wanted input.
  [[nodiscard]] const PortSet& differentiable() const { return differentiable_; }
  /// Which inputs backward may read.
  [[nodiscard]] PortSet needed_by_backward() const;

  /// How many rows a kernel sees, each of which may be a group of the batch's.
  [[nodiscard]] int64_t groups(const Resizer& resize) const {
    return ceil_div(resize(prepared_.rows), prepared_.lanes);
  }

  [[nodiscard]] bool has_checkpoints() const { return has_checkpoints_; }
  /// How many steps lie between two checkpoints: all of them, if there are none.
  [[nodiscard]] int64_t segment(int64_t steps) const;
  /// The values that a backward kernel reads, for so many steps and rows.
  [[nodiscard]] TapeFormat taped_values(int64_t steps, int64_t rows, const Resizer& resize) const;
  /// What forward leaves for backward: those values, or the checkpoints.
  [[nodiscard]] TapeFormat tape(int64_t steps, const Resizer& resize = {}) const;

 private:
  const Backend& backend_;
  Prepared prepared_;
  std::unique_ptr<Kernel> forward_;
  bool has_checkpoints_;
  PortSet differentiable_;
  mutable std::mutex mutex_;
  mutable std::map<Given, Gradient> gradients_;
};

}  // namespace loopfuse
