#pragma once

#include <nanobind/nanobind.h>

namespace loopfuse {

void bind_cuda(nanobind::module_& module);

}  // namespace loopfuse
