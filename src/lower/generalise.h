#pragma once

#include <set>

#include "lower/recording.h"

// Recordings of one step often differ only in sizes and numbers: the length of a source, a
// temperature. Comparing them shows which of those should be inputs of the kernel.
namespace loopfuse {

/// The same step with its sizes and numbers left out, but for zero sizes and those of weights.
/// Recordings with equal outlines are *relatives*.
Recording outline_of(Recording recording);

/// What the outline leaves out, in an order that relatives share.
Numbers numbers_of(Recording recording);

using TensorAxis = std::pair<int, int>;

/// What must stay as it was recorded, even if it differs among relatives.
struct Fixed {
  bool all_sizes = false;
  bool differences = false;   // between the axes of inputs, if they are the same in all relatives
  std::set<TensorAxis> axes;  // and every axis that is always as long as one of these
  std::set<int> calls;        // whose numbers may follow a size, but are no inputs themselves
};

struct GeneralStep {
  Recording recording;  // with new inputs after the others
  Numbers numbers;      // the values of those
  std::set<int> calls;  // that read one
};

/// A step that takes as inputs whatever differs between `recording` and its `relatives`.
/// With the `numbers` put back in their places, it is `recording`.
GeneralStep generalise(Recording recording, const std::vector<Numbers>& relatives,
                       const Fixed& fixed);

}  // namespace loopfuse
