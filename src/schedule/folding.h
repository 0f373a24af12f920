#pragma once

#include "ir/loop.h"
#include "kernels/abi.h"
#include "schedule/access.h"

// The windows of a convolution repeat each pixel many times. These functions let kernels read and
// write the image itself, so that the windows are never in memory.
namespace loopfuse {

/// The result of a Reshape as folded matrices over its operand's memory, if every user takes them.
std::optional<lf::Matrices> fold_operand(const Graph& graph, const Users& users, Id reshape,
                                         const Access& source);

/// An Unwindow and the sums and views before it, as one addition of `source` into the result.
struct Spread {
  Id source = -1;
  Access target = {};
  std::optional<lf::Matrices> matrices = {};  // in the place of `target`, for a product
  std::vector<Id> passed = {};                // the nodes that it replaces
};

Spread trace_spread(const Graph& graph, const Users& users, Id unwindow);

}  // namespace loopfuse
