#pragma once

#include <optional>

#include "events/model.h"

namespace loopfuse::events {

/// Writes each of `values` as a sum of coefficients times `variables`, plus an offset. The result
/// has a row per value, holding the coefficients and then the offset, with an empty Value for a
/// structural zero. There is no result unless every value is affine.
std::optional<std::vector<Values>> affine_forms(Graph& graph, const Ids& values,
                                                const Ids& variables);

}  // namespace loopfuse::events
