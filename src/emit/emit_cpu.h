#pragma once

#include <string>

#include "schedule/schedule.h"

namespace loopfuse {

/// The symbol under which a kernel exports its lf::Entries.
inline constexpr const char* kEntriesSymbol = "loopfuse_entries";

/// A whole translation unit that runs the schedule, for vectors of up to `vector_bytes`.
std::string emit_cpu(const Schedule& schedule, int vector_bytes);

}  // namespace loopfuse
