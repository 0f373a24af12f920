#pragma once

#include <functional>
#include <memory>

#include "lower/recording.h"

namespace loopfuse {

/// Equal for two recordings, or two calls, exactly when the core sees no difference.
std::string fingerprint(const Recording& recording);
std::string fingerprint(const Call& call);

/// A Program behind an interface that names none of the IR. It is all of the core that is
/// installed for the libtorch adapter. Copies share the program.
class CompiledStep {
 public:
  /// Strides are in elements. Null data stands for no tensor.
  struct Array {
    void* data = nullptr;
    Ints strides = {};
  };
  using Arrays = std::vector<Array>;

  /// What a run borrows from libtorch: threads on the CPU, and memory on a GPU.
  struct Resources {
    int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
    int64_t threads;
    std::function<char*(int64_t bytes)> allocate;
    int64_t graph_steps;
  };

  /// Compiles the recording, unless it was seen lately. `wanted` marks the inputs that need
  /// gradients, and `gpu` is the number of the device, if any. Throws Unsupported or BuildError.
  CompiledStep(const Recording& recording, const std::vector<bool>& wanted, bool low_memory,
               std::optional<int> gpu);

  /// Whether libtorch's current stream is being captured as a CUDA graph. Throws BuildError.
  static bool is_capturing(int gpu);

  /// On a GPU, calls `check` the first time that a kernel is named, and from then on throws the
  /// BuildError that it threw, if any. `given` names a backward kernel, or if empty the forward
  /// one.
  void check_once(const std::vector<bool>& given, const std::function<void()>& check) const;

  /// Which results depend on a wanted input.
  [[nodiscard]] std::vector<bool> differentiable() const;
  /// Which inputs `backward` may read.
  [[nodiscard]] std::vector<bool> needed_by_backward() const;
  [[nodiscard]] int64_t tape_bytes(int64_t steps) const;

  /// Returns false if the kernel met a value that PyTorch would have raised an error for.
  [[nodiscard]] bool forward(const Arrays& inputs, const Arrays& results, void* tape, int64_t steps,
                             const Resources& resources) const;

  /// Builds the backward for when just the `given` results have a gradient, and lists the inputs
  /// that it gives one for. Throws BuildError.
  [[nodiscard]] std::vector<int> build_backward(const std::vector<bool>& given) const;
  void backward(const Arrays& inputs, const Arrays& result_gradients, const Arrays& input_gradients,
                void* tape, int64_t steps, const Resources& resources) const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace loopfuse
