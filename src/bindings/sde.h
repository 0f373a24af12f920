#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

/// Adds the submodule `sde`.
void bind_sde(nanobind::module_& parent);

}  // namespace loopfuse
