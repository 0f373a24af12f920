#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "api/first_run.h"
#include "lower/recording.h"
#include "runtime/resources.h"
#include "schedule/launch_costs.h"

// All that a front end needs of the core. It is installed for the libtorch adapter, so it shows
// none of the IR. Methods may be called from several threads at once.
namespace loopfuse {

class Backend;
class Program;
class Relatives;
struct Loop;
struct LoopKernels;

using Flags = std::vector<bool>;

/// Remembers why a kernel did not build or work, until the choice of compiler changes.
class FailureMemo {
 public:
  /// Throws the BuildError again, if there has been one.
  void rethrow() const;
  /// Calls `action`, unless there has been a BuildError. Keeps one that it throws.
  void attempt(const std::function<void()>& action);

 private:
  mutable std::mutex mutex_;
  std::string reason_;
  std::string toolchain_;
};

struct VariantKey {
  Flags wanted;  // the inputs that need gradients
  bool low_memory = false;
  int64_t rows = 0;  // if not zero, the loop already describes one of that many rows

  bool operator<(const VariantKey& other) const {
    return std::tie(wanted, low_memory, rows) <
           std::tie(other.wanted, other.low_memory, other.rows);
  }
};

/// What a backward kernel returns, as positions among the inputs.
struct Differentiated {
  std::vector<int> inputs;   // that get a gradient
  std::vector<int> flagged;  // those of them that a gradient may not reach
};

/// A step's kernels for one choice of inputs that need gradients. Its results are each carry's
/// final value, then the outputs. Building and running throw BuildError.
class Variant {
 public:
  Variant(const Backend& backend, const Loop& loop, VariantKey key, FailureMemo& forward_failure);
  ~Variant();

  [[nodiscard]] const VariantKey& key() const { return key_; }
  [[nodiscard]] const Program& program() const { return *program_; }
  /// Which results depend on a wanted input.
  [[nodiscard]] const Flags& differentiable() const;
  /// Which inputs `backward` may read. Empty if no result is differentiable.
  [[nodiscard]] const Flags& needed_by_backward() const { return needed_; }
  /// For each host call with a backward, the arguments that need gradients. It is empty if backward
  /// runs the steps again, since the front end should then keep nothing from forward either.
  [[nodiscard]] std::map<int, std::vector<int>> host_gradients() const;
  /// It reads the inputs only if the step has extents.
  [[nodiscard]] int64_t tape_bytes(int64_t steps, const Buffers& inputs = {}) const;

  /// Builds the forward kernel. On a GPU, the first call also has `trial` check it. An empty
  /// `trial` leaves the check for later.
  void prepare_forward(int64_t steps, const Trial& trial) const;
  /// Likewise, for the backward in which just the `given` results have a gradient, and the
  /// `partial` ones have it at some steps only.
  Differentiated prepare_backward(const Flags& given, const Flags& partial, int64_t steps,
                                  const Trial& trial) const;

  // See runtime/driver.h.
  void forward(const Buffers& inputs, const Buffers& results, void* tape, int64_t steps,
               const Resources& resources) const;
  void backward(const Buffers& inputs, const Buffers& result_gradients,
                const Buffers& input_gradients, void* tape, int64_t steps,
                const Resources& resources) const;

 private:
  struct State;
  State& state_of(const Flags& given) const;
  void check_once(const Flags& given, int64_t steps, const Trial& trial) const;

  VariantKey key_;
  std::unique_ptr<Program> program_;
  Flags needed_;
  FailureMemo& forward_failure_;
  mutable std::mutex mutex_;
  mutable std::map<Flags, std::unique_ptr<State>> states_;  // by `given`, which forward has empty
};

class Executable;

/// A gradient as loops that can themselves be differentiated; see autodiff/stages.h.
struct StagedGradient {
  struct Result {
    DType dtype;
    Shape shape;
    bool is_per_step;
  };

  struct Part {
    std::shared_ptr<const Executable> executable;
    std::vector<int> sources;
    std::vector<Result> results;
  };

  std::vector<Part> parts;
  std::map<int, int> gradients;
};

/// A step, compiled for one back end.
class Executable {
 public:
  /// Throws Unsupported. It may share its kernels with earlier steps among the `relatives`.
  Executable(const Recording& recording, const Backend& backend, Relatives& relatives);
  /// For a loop that the core has built itself, such as a solver's.
  Executable(const Loop& loop, const Backend& backend);

  /// The one that was made for an equal recording lately, or else a new one. It serves a
  /// front end that records on every call, and takes only recordings that may not be split.
  static std::shared_ptr<const Executable> find(const Recording& recording, const Backend& backend);

  [[nodiscard]] const StepSplit& split() const { return split_; }
  /// The front end gives these to its variants, as 0-d arrays after the inputs of the split.
  [[nodiscard]] const Numbers& numbers() const { return numbers_; }
  /// Positions among the inputs and numbers. These must be in the host's memory, on any device.
  [[nodiscard]] std::set<int> size_inputs() const;
  [[nodiscard]] const Loop& loop() const;
  /// The loop at the recorded sizes, if its relatives have given it extents. It takes no numbers.
  [[nodiscard]] const Loop* loop_at_own_sizes() const { return at_own_sizes_.get(); }
  /// Of a recorded step. They say how many steps make up for a launch.
  [[nodiscard]] const LaunchCosts& costs() const { return costs_; }
  /// Whether its kernel saves more at each step than its host calls cost.
  [[nodiscard]] bool outweighs_host_calls() const { return outweighs_host_calls_; }
  /// Throws the BuildError that a forward kernel has met, if any.
  void rethrow_failure() const;

  /// The key need not mention the numbers.
  const Variant& variant(VariantKey key) const;
  /// Null if something in the step stands in the way. `wanted` need not mention the numbers.
  const StagedGradient* staged_gradient(Flags wanted, const Flags& given) const;

 private:
  const Backend& backend_;
  StepSplit split_;
  std::shared_ptr<LoopKernels> kernels_;
  std::shared_ptr<const Loop> at_own_sizes_;
  Numbers numbers_;
  LaunchCosts costs_;
  bool outweighs_host_calls_ = true;
  mutable std::map<std::pair<Flags, Flags>, StagedGradient> staged_;  // under the kernels' lock
};

}  // namespace loopfuse
