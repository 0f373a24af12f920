#pragma once

#include <nanobind/nanobind.h>

#include "lower/recording.h"
#include "runtime/host.h"
#include "runtime/layout.h"

namespace loopfuse {

/// From the plain tuples of `Recording.for_core` in python/loopfuse/_recording.py.
Recording to_recording(nanobind::handle description);

/// From a sequence of tensors, in which None stands for no tensor.
std::vector<Buffer> to_buffers(nanobind::handle tensors);

/// PyTorch's threads, and Python's Ctrl-C.
Host python_host(int64_t threads);
void set_parallel_for(uintptr_t address);

}  // namespace loopfuse
