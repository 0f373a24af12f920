#pragma once

#include <map>
#include <memory>

#include "pipeline.h"
#include "runtime/host.h"
#include "runtime/kernel.h"
#include "runtime/layout.h"

namespace loopfuse {

/// A compiled loop with its backward: all that a front end needs of the core.
///
/// The front end owns every tensor, in any strides. Those of level Step have a leading time axis.
/// Methods may be called from several threads at once.
class Program {
 public:
  /// With `low_memory` the tape holds only the carries of every √T-th step, and backward
  /// recomputes the steps between. That is also done unasked where it is quicker.
  Program(const Loop& lowered, const PortSet& wanted, bool low_memory, int64_t given_rows = 0);

  struct Gradient {
    Kernel kernel;
    std::vector<int> differentiated;  // the inputs that it gives a gradient for
    std::vector<int> flagged;         // those of them that a gradient may not reach
  };

  [[nodiscard]] const Prepared& prepared() const { return prepared_; }
  [[nodiscard]] const Kernel& kernel() const { return forward_; }
  /// The backward for when just the `given` outputs have a gradient.
  const Gradient& gradient(const Given& given) const;

  /// Which outputs depend on a wanted input.
  [[nodiscard]] const PortSet& differentiable() const { return differentiable_; }
  /// Which inputs `backward` may read.
  [[nodiscard]] PortSet needed_by_backward() const;
  [[nodiscard]] int64_t tape_bytes(int64_t steps) const;

  void forward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs, char* tape,
               int64_t steps, const Host& host) const;

  /// `output_gradients` is as `backward_sources` takes it. `input_gradients` follows the
  /// `differentiated` list of the matching gradient, and may go on with its `flagged` list.
  void backward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& output_gradients,
                const std::vector<Buffer>& input_gradients, char* tape, int64_t steps,
                const Host& host) const;

  struct Sources {
    std::vector<Buffer> buffers;  // the inputs of a backward kernel, but for the tape
    Given given;
  };
  /// `output_gradients` has a null buffer for each output without one. A second buffer per output
  /// may follow: null, or a bool for each step that says whether that step has a gradient.
  [[nodiscard]] Sources backward_sources(const std::vector<Buffer>& inputs,
                                         const std::vector<Buffer>& output_gradients) const;

  // The tape's format, for back ends.
  [[nodiscard]] bool low_memory() const { return low_memory_; }
  /// How many steps lie between two checkpoints: all of them, unless memory is low.
  [[nodiscard]] int64_t segment(int64_t steps) const;
  /// Places the taped values of `steps` by `rows` after `data`; returns their size.
  int64_t lay_out_tape(char* data, int64_t steps, int64_t rows, std::span<Layout> layouts) const;
  [[nodiscard]] char* checkpoint(char* tape, int64_t segment, int64_t row) const;

 private:
  Prepared prepared_;
  Kernel forward_;
  bool low_memory_;
  PortSet differentiable_;
  mutable std::mutex mutex_;
  mutable std::map<Given, std::unique_ptr<Gradient>> gradients_;
};

}  // namespace loopfuse
