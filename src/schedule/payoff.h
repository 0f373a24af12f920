#pragma once

#include <algorithm>
#include <cstdint>

// Where a kernel is no faster than the user's loop. Each bound is about where the two were level
// on a CPU.
namespace loopfuse {

/// A launch from Python costs as much as some dozens of PyTorch's calls on small tensors. One from
/// libtorch needs no such bound, since its cost lies in the recording, which is over by then.
inline bool replaces_enough_calls(int64_t calls, int64_t inputs, int64_t extents,
                                  bool has_gradients) {
  // Autograd triples the cost of PyTorch's calls, but only doubles that of a launch.
  const int64_t fewest_calls = has_gradients ? 48 : 88;
  constexpr int64_t kCallsPerInput = 6;    // each has to be found, checked and passed on
  constexpr int64_t kCallsPerExtent = 48;  // whose inputs are built and padded for each launch
  return calls >= std::max(fewest_calls, kCallsPerInput * inputs) + kCallsPerExtent * extents;
}

/// A host call takes longer than the same call in the user's loop, by about four small ones, with
/// gradients or without. `computing_calls` are the step's others, less its views.
inline bool makes_up_for_host_calls(int64_t computing_calls, int64_t host_calls) {
  constexpr int64_t kCallsPerHostCall = 4;
  return host_calls == 0 || computing_calls > kCallsPerHostCall * host_calls;
}

}  // namespace loopfuse
