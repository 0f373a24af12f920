#pragma once

#include "libtorch/trace.h"

namespace loopfuse::detail {

/// Notes that the scan at `place` has had a kernel built for `trace`. When that has happened again
/// and again, it warns once, and says what changes.
void note_build(const std::string& place, const std::shared_ptr<const Trace>& trace);

}  // namespace loopfuse::detail
