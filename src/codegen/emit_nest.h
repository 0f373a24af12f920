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

/// Then the divisor is checked, since PyTorch raises an error for zero.
inline bool divides_integers(const Node& node) {
  return (node.op == Op::Div || node.op == Op::Mod) && node.dtype == DType::Int64;
}

}  // namespace loopfuse
