#pragma once

#include <nanobind/nanobind.h>

#include "lower/recording.h"
#include "runtime/resources.h"

namespace loopfuse {

/// From the plain tuples of `Recording.for_core` in python/loopfuse/_plan/recording.py.
Recording to_recording(nanobind::handle description);

/// From a sequence of tensors, in which None stands for no tensor.
Buffers to_buffers(nanobind::handle tensors);

/// From an integer.
void* to_pointer(nanobind::handle address);

/// The tensor must be contiguous, or None.
template <class T = void>
T* data_of(nanobind::handle tensor) {
  return tensor.is_none() ? nullptr : static_cast<T*>(to_pointer(tensor.attr("data_ptr")()));
}

/// PyTorch's threads, and Python's Ctrl-C.
Threads python_threads(int64_t threads);
void set_parallel_for(uintptr_t address);

}  // namespace loopfuse
