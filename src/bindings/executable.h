#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

/// Back ends, executables and their variants.
void bind_executable(nanobind::module_& module);

}  // namespace loopfuse
