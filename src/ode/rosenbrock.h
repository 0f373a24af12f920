#pragma once

#include "ode/step.h"

namespace loopfuse::ode {

/// A step for stiff equations: one Jacobian, one factorisation, and a linear solve for each stage.
/// Throws Unsupported if the field has no Jacobian in a kernel, or too large a one.
Step rosenbrock_step(const BoundField& field, const Tableau& tableau, const Interval& interval,
                     const Values& states);

}  // namespace loopfuse::ode
