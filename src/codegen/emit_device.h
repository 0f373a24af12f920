#pragma once

#include <optional>

#include "codegen/thread_map.h"

namespace loopfuse {

/// How the recurrence runs on a GPU.
enum class Recurrence : uint8_t {
  General,        // one launch for each task of each step
  PerElement,     // one launch, in which a thread takes an element through all steps
  BlockResident,  // one launch, in which a block takes a row through all steps
};

inline constexpr int64_t kBlockThreads = 256;
inline constexpr int64_t kMostResidentThreads = 512;

/// What a GPU has room for.
struct DeviceLimits {
  int64_t shared_bytes;  // for one block
  int64_t processors;
};

/// A kernel of the generated source, or a product that is left to cuBLAS.
struct DeviceTask {
  std::string name;
  ThreadMap map = {};
  std::optional<lf::Product> product = {};
};

/// A schedule as CUDA source, and what it takes to launch it.
struct DeviceCode {
  std::string source;
  std::vector<int> slots;  // whose arrays follow lf::Launch in a kernel's parameter
  std::array<std::vector<DeviceTask>, static_cast<size_t>(Phase::Finish) + 1> tasks;
  std::vector<DeviceTask> row_sums;  // turn the rows' copies of a Partial into its total
  Recurrence recurrence = Recurrence::General;
  /// May stand in for a General recurrence: one launch, with a block on each processor.
  std::optional<DeviceTask> cooperative;
  int64_t resident_threads = 0;
  int64_t shared_bytes = 0;  // of weights that a resident or cooperative block keeps
  bool may_fault = false;

  [[nodiscard]] const std::vector<DeviceTask>& in(Phase phase) const {
    return tasks[static_cast<size_t>(phase)];
  }
};

DeviceCode emit_device(const Schedule& schedule, DeviceLimits limits);

}  // namespace loopfuse
