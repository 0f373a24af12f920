#pragma once

#include <nanobind/nanobind.h>

#include "runtime/resources.h"

namespace loopfuse {

/// Has host calls opened by `open`, as python/loopfuse/_run/host_calls.py does it. That must
/// outlive `resources`.
void lend_host_calls(Resources& resources, nanobind::handle open);

void bind_host_calls(nanobind::module_& module);

}  // namespace loopfuse
