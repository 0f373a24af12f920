#pragma once

#include "passes/split_rows.h"

// Where a kernel is no faster than the user's loop. Each bound is about where the two were level
// on a CPU.
namespace loopfuse {

/// A launch from Python costs as much as some dozens of PyTorch's calls on small tensors. One from
/// libtorch needs no such bound, since its cost lies in the recording, which is over by then.
inline bool replaces_enough_calls(int64_t calls) {
  constexpr int64_t kFewestCalls = 48;
  return calls >= kFewestCalls;
}

/// A host call takes longer than the same call in the user's loop, by about four small ones, with
/// gradients or without. `computing_calls` are the step's others, less its views.
inline bool makes_up_for_host_calls(int64_t computing_calls, int64_t host_calls) {
  constexpr int64_t kCallsPerHostCall = 4;
  return host_calls == 0 || computing_calls > kCallsPerHostCall * host_calls;
}

/// PyTorch's vectors run across rows, so it wins on a large batch of narrow ones.
inline bool has_many_narrow_rows(const Loop& one_row, int64_t rows) {
  constexpr int64_t kWidestNarrowRow = 7;  // under half a vector
  constexpr int64_t kMostRows = 500;       // times the square of their width
  const int64_t width = widest_step_value(one_row);
  return width <= kWidestNarrowRow && rows >= kMostRows * width * width;
}

}  // namespace loopfuse
