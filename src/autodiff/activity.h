#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// One flag per input or per output of a loop.
using PortSet = std::vector<bool>;

/// The nodes that some of `inputs` influences differentiably, at this step or an earlier one.
NodeSet influenced_by(const Loop& loop, const PortSet& inputs);

/// The nodes that influence some of `outputs` differentiably, at this step or a later one.
NodeSet influencing(const Loop& loop, const PortSet& outputs);

/// The operands that receive a gradient from `node`.
std::vector<Id> differentiable_operands(const Graph& graph, const Node& node);

/// The outputs that depend on the chosen inputs.
PortSet differentiable_outputs(const Loop& loop, const PortSet& inputs);

}  // namespace loopfuse
