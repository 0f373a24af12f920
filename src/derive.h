#pragma once

#include "autodiff/forward.h"
#include "autodiff/obstacles.h"
#include "autodiff/stages.h"
#include "passes/map_members.h"

// What a front end needs for forward mode, `vmap` and higher derivatives. Each takes a loop as
// lowering gives it, and gives loops of the same kind, so they compose in any order.
namespace loopfuse {

TangentLoop derive_tangents(const Loop& loop, const PortSet& inputs);
MappedLoop derive_mapped(const Loop& loop, const PortSet& inputs, int64_t members);
Loop derive_taped(const Loop& loop, const PortSet& wanted);
GradientStages derive_gradient(const Loop& loop, const PortSet& wanted, const Given& given);

}  // namespace loopfuse
