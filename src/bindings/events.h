#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

/// Adds what python/loopfuse/events calls.
void bind_events(nanobind::module_& module);

}  // namespace loopfuse
