#pragma once

#include <optional>

#include "schedule/thread_map.h"

namespace loopfuse {

/// Work that any team of GPU threads can do on any of the steps and rows.
struct DeviceTask {
  enum class Kind : uint8_t {
    Nest,
    Clears,  // those of a nest: the threads that clear a target are not those that add into it
    Product,
    Routine,
    Host,    // the front end queues its work
    RowSum,  // adds the rows' copies of a Partial to its total
  };

  Kind kind;
  std::string name;
  int index;  // of the task within its phase, of a RowSum's slot, or of a Host's call
  ThreadMap map = {};
  lf::Product product = {};
  bool by_cublas = false;  // a product, unless a kernel takes the whole recurrence
  /// Set if its loops or its arrays have sizes that only a run knows: how often those change.
  std::optional<Level> sized = {};
};

using DeviceTasks = std::vector<DeviceTask>;

/// A product of the task's, at the sizes of one run.
lf::Product resized(lf::Product product, const Resizer& resize);

/// Their lanes are yet to be chosen.
DeviceTasks list_device_tasks(const Schedule& schedule, Phase phase);

/// Whether a nest that folds gives every element of its targets, which then need no clearing.
bool replaces_targets(const Schedule& schedule, const Nest& nest, const ThreadMap& map);

/// How a task uses a slot.
struct Touch {
  enum class Way : uint8_t { Reads, Writes, Updates };

  int slot;
  Way way;
  bool next_step = false;
  /// If not zero, the work for position `i` of so many touches only elements that are `i` more
  /// than a multiple of this.
  int64_t period = 0;
};

/// The extent of a nest that is one spread loop, or else zero.
int64_t period_of(const DeviceTask& task);

std::vector<Touch> touches_of(const Schedule& schedule, const DeviceTask& step_task);

}  // namespace loopfuse
