#pragma once

#include <string>

#include "codegen/schedule.h"
#include "codegen/writer.h"

namespace loopfuse {

/// The symbol under which a kernel exports its lf::Entries.
inline constexpr const char* kEntriesSymbol = "loopfuse_entries";

/// A whole translation unit that runs the schedule, for vectors of up to `vector_bytes`.
std::string emit(const Schedule& schedule, int vector_bytes);

std::string task_name(Phase phase, int position);

/// Writes the call's lf::Product as a variable named `product`.
void declare_product(Writer& out, const ProductCall& call, std::string_view specifiers);

}  // namespace loopfuse
