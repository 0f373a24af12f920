#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

/// Adds the submodule `ode`.
void bind_ode(nanobind::module_& parent);

}  // namespace loopfuse
