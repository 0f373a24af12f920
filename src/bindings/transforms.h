#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

/// Adds the class `Loop`, whose methods derive other loops from it.
void bind_transforms(nanobind::module_& module);

}  // namespace loopfuse
