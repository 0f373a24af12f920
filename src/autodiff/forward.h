#pragma once

#include "autodiff/activity.h"

namespace loopfuse {

/// A loop that computes tangents beside its values. Its inputs are the original's, then a tangent
/// for each that has one; its outputs likewise.
struct TangentLoop {
  Loop loop;
  PortSet outputs;  // of the original, that have a tangent
};

/// Forward mode. The loop must have no obstacle; see derive.h.
TangentLoop with_tangents(const Loop& loop, const PortSet& inputs);

}  // namespace loopfuse
