#pragma once

#include "events/model.h"

namespace loopfuse::events {

/// A translation unit that defines the neuron's lf::NeuronKernel. It advances exactly if the
/// rates and conditions are affine in the states that move, and by Runge-Kutta otherwise.
std::string emit_neuron(Model model);

}  // namespace loopfuse::events
