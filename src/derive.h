#pragma once

#include "autodiff/forward.h"
#include "autodiff/stages.h"
#include "passes/map_members.h"

// What a front end needs for forward mode, `vmap` and higher derivatives. Each takes a loop as
// lowering gives it, and gives loops of the same kind, so they compose in any order.
namespace loopfuse {

/// What in the loop keeps all of these from applying, or nothing.
std::string obstacle_to_transforms(const Loop& loop);

/// Whether the user has written a backward for part of it that gives only a first derivative.
bool has_opaque_backward(const Loop& loop);

/// Whether a user's backward, given two gradients in turn, may give other than for their sum.
bool has_nonlinear_backward(const Loop& loop);

TangentLoop derive_tangents(const Loop& loop, const PortSet& inputs);
MappedLoop derive_mapped(const Loop& loop, const PortSet& inputs, int64_t members);
Loop derive_taped(const Loop& loop, const PortSet& wanted);
GradientStages derive_gradient(const Loop& loop, const PortSet& wanted, const Given& given);

}  // namespace loopfuse
