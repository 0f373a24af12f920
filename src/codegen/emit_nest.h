#pragma once

#include "codegen/thread_map.h"
#include "codegen/writer.h"

namespace loopfuse {

/// Writes the function `name`, which runs a nest over some steps of every row of a frame.
void emit_nest(Writer& out, const Schedule& schedule, const Nest& nest, const std::string& name,
               int vector_bytes);

ThreadMap thread_map_of(const Schedule& schedule, const Nest& nest);

/// Writes the body of a device function, in which a `team` runs a nest over a `part` of a `frame`.
/// The caller clears the targets that need it.
void emit_device_nest(Writer& out, const Schedule& schedule, const Nest& nest,
                      const ThreadMap& map);

}  // namespace loopfuse
