#pragma once

#include "sde/schemes.h"

// The stochastic adjoint: Li, Wong, Chen and Duvenaud (2020), Scalable Gradients for Stochastic
// Differential Equations. Its clock is the user's negated, so its steps too run from start to end.
namespace loopfuse::sde {

/// One step back. `states` are the method's, then the gradient of each. Gives their next values,
/// then the gradient of each `wanted` parameter as a sum over all steps.
Values adjoint_step(Method method, const Equation& equation, const Values& parameters,
                    const PortSet& wanted, const Increment& step, const Values& states);

}  // namespace loopfuse::sde
