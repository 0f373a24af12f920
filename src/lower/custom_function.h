#pragma once

#include "lower/arguments.h"

namespace loopfuse {

/// Lowers `loopfuse::cotangents`, the call at `position` in the recording.
Values lower_cotangents(const Call& call, int position, const TensorStore& store, Graph& graph);

/// Lowers `loopfuse::custom`: ties a Function's outputs to its recorded backward.
Values lower_custom_function(const Arguments& call, const TensorStore& store);

}  // namespace loopfuse
