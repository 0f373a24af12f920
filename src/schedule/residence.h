#pragma once

#include <map>
#include <optional>

#include "kernels/device_abi.h"
#include "schedule/device_task.h"

namespace loopfuse {

/// What a GPU has room for.
struct DeviceLimits {
  int64_t shared_bytes;  // for one block
  int64_t processors;
};

/// A slot that a block keeps in its shared memory, and how it meets the slot's array.
struct OnChip {
  enum class Traffic : uint8_t {
    None,      // a step writes it, then reads it
    Total,     // it comes in before the steps, and goes out after them
    Carried,   // likewise
    Recorded,  // a carry whose every entry goes out
    Written,   // each step's entry goes out
    Fetched,   // each step's entry comes in, some steps early
  };

  Traffic traffic;
  int64_t entries;     // step t uses number t modulo this
  int64_t offset = 0;  // in bytes
};

/// Whom the threads must wait for before a task.
enum class Wait : uint8_t { Nobody, Block, Crew };

/// One launch, in which each *crew* of blocks takes some rows through all the steps. A crew of one
/// block takes one row. Larger crews all run at once, and meet at barriers in global memory.
struct Residence {
  int64_t blocks = 1;  // of a crew
  int64_t threads = 0;
  int64_t shared_bytes = 0;
  std::map<int, OnChip> on_chip;    // by slot
  std::map<int, lf::Holding> held;  // by the slot of the packed weight
  std::vector<Wait> waits;          // before each task of the step
};

/// Nothing if the rows' steps are not independent, or the front end has a part in them.
std::optional<Residence> reside_in_block(const Schedule& schedule, const DeviceTasks& step,
                                         DeviceLimits limits);
std::optional<Residence> reside_in_crew(const Schedule& schedule, const DeviceTasks& step,
                                        DeviceLimits limits);

}  // namespace loopfuse
