#pragma once

#include "runtime/layout.h"
#include "schedule/schedule.h"

// How the slots of a schedule meet the tensors of a run, on any device.
namespace loopfuse {

/// The tensors of a run. An output without data is computed and dropped.
struct Ports {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
};

inline int64_t bytes_of(const Slot& slot) { return slot.elements * size_of(slot.dtype); }

inline bool is_port(const Slot& slot) {
  return slot.storage == Storage::Input || slot.storage == Storage::Output;
}

inline const Port& port_of(const Loop& loop, const Slot& slot) {
  return (slot.storage == Storage::Input ? loop.inputs : loop.outputs)[slot.link];
}

inline const Layout& layout_of(const Ports& ports, const Slot& slot) {
  return (slot.storage == Storage::Input ? ports.inputs : ports.outputs)[slot.link];
}

inline bool is_shared(const Loop& loop, const Slot& slot) {
  return is_port(slot) ? port_of(loop, slot).level == Level::Shared
                       : slot.storage == Storage::Shared;
}

inline bool is_per_step(const Loop& loop, const Slot& slot) {
  return is_port(slot) ? port_of(loop, slot).level == Level::Step
                       : slot.storage == Storage::Chunk || slot.storage == Storage::Carry;
}

}  // namespace loopfuse
