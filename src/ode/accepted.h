#pragma once

#include <span>

#include "ir/type.h"

namespace loopfuse::ode {

/// One step of one lane, as `search_loop` reports it and `grid_loop` takes it.
struct Span {
  double start = 0;
  double end = 0;
  double side = 0;
};

/// The attempts of one launch of a search.
struct Attempts {
  const Span* spans = nullptr;  // (steps, width)
  int64_t steps = 0;
  int64_t width = 0;
  Ints lanes;  // which lane each column is; any further ones are padding
};

/// The steps for `grid_loop` to take again, as (steps, lanes). The first launch holds every lane.
/// Each lane begins with a step without width, and one that has fewer steps ends in such steps.
std::vector<Span> accepted_steps(std::span<const Attempts> launches);

}  // namespace loopfuse::ode
