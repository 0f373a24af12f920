#pragma once

#include "codegen/schedule.h"
#include "codegen/writer.h"

namespace loopfuse {

/// Writes the function `name`, which runs a nest over some steps of every row of a frame.
void emit_nest(Writer& out, const Schedule& schedule, const Nest& nest, const std::string& name,
               int vector_bytes);

}  // namespace loopfuse
