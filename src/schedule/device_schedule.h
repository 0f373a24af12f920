#pragma once

#include <map>

#include "schedule/thread_map.h"

namespace loopfuse {

inline constexpr int64_t kBlockThreads = 256;  // NVIDIA's usual advice; not tuned

/// What a GPU has room for.
struct DeviceLimits {
  int64_t shared_bytes;  // for one block
  int64_t processors;
};

/// How the recurrence runs on a GPU.
enum class Recurrence : uint8_t {
  General,        // one launch for each task of each step
  PerElement,     // one launch, in which a thread takes an element through all steps
  BlockResident,  // one launch, in which a block takes a row through all steps
};

/// Work that any team of GPU threads can do on any of the steps and rows.
struct DeviceTask {
  enum class Kind : uint8_t {
    Nest,
    Clears,  // those of a nest: the threads that clear a target are not those that add into it
    Product,
    Cublas,  // a product that needs no generated code
    Routine,
    Host,    // the front end queues its work
    RowSum,  // turns the rows' copies of a Partial into its total
  };

  Kind kind;
  std::string name;
  int index;  // of the task within its phase, of a RowSum's slot, or of a Host's call
  ThreadMap map = {};
  lf::Product product = {};
};

/// A weight that each block keeps whole in its shared memory.
struct KeptWeight {
  int64_t offset;  // in bytes of shared memory
  int64_t elements;
};

/// A weight whose columns are dealt out among the shared memories of all processors.
struct DividedWeight {
  int64_t offset;  // in bytes of shared memory
  int64_t k, n;
  int64_t columns;  // for each block
};

/// How a schedule runs on a GPU.
struct DeviceSchedule {
  std::vector<int> slots;  // whose arrays follow lf::Launch in a kernel's parameter
  PerPhase<std::vector<DeviceTask>> tasks;
  std::vector<DeviceTask> row_sums;
  Recurrence recurrence = Recurrence::General;
  int64_t resident_threads = 0;
  std::map<int, KeptWeight> kept;  // by slot
  /// With these, one cooperative launch may stand in for a General recurrence.
  std::map<int, DividedWeight> divided;
  int64_t shared_bytes = 0;  // of the kept or divided weights
  bool may_fault = false;

  [[nodiscard]] const std::vector<DeviceTask>& in(Phase phase) const {
    return tasks[static_cast<size_t>(phase)];
  }
};

DeviceSchedule schedule_for_device(const Schedule& schedule, DeviceLimits limits,
                                   bool (&suits_cublas)(const lf::Product&));

}  // namespace loopfuse
