#pragma once

#include "cuda/module.h"
#include "runtime/program.h"

namespace loopfuse::cuda {

/// Runs a Program on a GPU. Arguments are as for Program, in device memory. Calls queue their work
/// and return; they may come from several threads at once.
class DeviceProgram {
 public:
  DeviceProgram(const Program& program, const Device& device)
      : program_(program), device_(device) {}

  [[nodiscard]] const Program& program() const { return program_; }
  /// One of the program's kernels, built on first use. Throws BuildError.
  const Module& module(const Kernel& kernel) const;

  void forward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs, char* tape,
               int64_t steps, const Queue& queue) const;
  void backward(const std::vector<Buffer>& inputs, const std::vector<Buffer>& output_gradients,
                const std::vector<Buffer>& input_gradients, char* tape, int64_t steps,
                const Queue& queue) const;

 private:
  const Program& program_;
  const Device& device_;
  mutable std::mutex mutex_;
  mutable std::map<const Kernel*, Module> modules_;
};

}  // namespace loopfuse::cuda
