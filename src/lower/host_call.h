#pragma once

#include "lower/aliasing.h"

namespace loopfuse {

/// Leaves a call, and its backward, to the front end. Gives a value for each of `results`, which is
/// empty if that tensor has no elements or has a dtype that kernels lack.
Values lower_host_call(int position, const std::vector<int>& results, TensorStore& store,
                       Graph& graph);

}  // namespace loopfuse
