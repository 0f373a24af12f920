#pragma once

#include "autodiff/backward.h"

namespace loopfuse {

/// A loop, and where in a list of arrays it finds its inputs. Its outputs join that list.
struct Stage {
  Loop loop;
  std::vector<int> sources;
};

/// A backward as ordinary loops, which can be mapped and differentiated like any other. One fills
/// the tape, one goes back through the steps, and one finishes what needs their totals.
///
/// The list starts with the inputs of a `Backward`, but for the tape.
struct GradientStages {
  std::vector<Stage> stages;
  std::vector<int> taped;  // what the first stage gives, as positions on the tape; none if left out
  std::map<int, int> gradients;  // where each ends up in the list, by the position of its input
  std::map<int, int> flags;      // likewise; see `Backward`
};

/// The loop with the whole tape as further outputs, which spares a backward its first stage.
Loop with_tape(Loop loop, const PortSet& wanted);

/// The loop must not yet be split into rows.
GradientStages gradient_stages(const Loop& loop, const PortSet& wanted, const Given& given);

}  // namespace loopfuse
