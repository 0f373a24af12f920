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

inline const Layout& layout_of(const Ports& ports, const Slot& slot) {
  return (slot.storage == Storage::Input ? ports.inputs : ports.outputs)[slot.link];
}

}  // namespace loopfuse
