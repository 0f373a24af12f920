#pragma once

#include "sde/schemes.h"

namespace loopfuse::sde {

/// The times between which steps of `dt` go, with the last one cut short. They add up one by one,
/// in float32 if `single`, so that they meet a Brownian motion where torchsde's do.
/// Throws std::invalid_argument if they stall, or are too many.
std::vector<double> knots_between(double start, double end, double dt, bool single);

/// A differentiable loop over known steps.
///
/// Inputs: per step, its start and end as one vector; per step, the noise as (kinds, batch,
/// `noises`); the method's states; the parameters. The kinds are dW and, for Srk, the step's area.
/// With `is_standard`, they are made from as many standard normal numbers instead.
/// Outputs: the last states; per step, the equation's next state.
Loop solver_loop(const Equation& equation, Method method, int64_t noises, bool is_standard);

/// The loop of the adjoint method. Its inputs are those above, with the states' gradients after the
/// states. Outputs: the last of both; the gradient of each `wanted` parameter.
Loop adjoint_loop(const Equation& equation, Method method, int64_t noises, const PortSet& wanted);

}  // namespace loopfuse::sde
