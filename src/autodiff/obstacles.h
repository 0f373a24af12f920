#pragma once

#include "ir/loop.h"

// What keeps a loop from having more than a plain backward.
namespace loopfuse {

/// What in the loop rules out forward mode, `vmap` and higher derivatives, or nothing.
std::string obstacle_to_transforms(const Loop& loop);

/// Whether the user has written a backward for part of it that gives only a first derivative.
bool has_opaque_backward(const Loop& loop);

/// Whether a user's backward, given two gradients in turn, may give other than for their sum.
bool has_nonlinear_backward(const Loop& loop);

}  // namespace loopfuse
