#pragma once

#include "ode/ports.h"

namespace loopfuse::ode {

struct GridOptions {
  Output output = Output::States;
  bool cubic = false;        // the dense output of a fixed-step method
  bool perturb = false;      // whether such a method reads the field strictly inside each step
  bool single_time = false;  // whether times are float32
};

/// A differentiable loop over steps that are known beforehand.
///
/// Inputs: the direction; per step, (lanes, 2) with its start and end; the states; the parameters.
/// Outputs: the last states, then `options.output`.
///
/// An adaptive method has a third column per step, the side to nudge its end to. Its first step
/// must have no width, and so must the one after a jump: such a step just evaluates the field.
Loop grid_loop(const Field& field, const Tableau& tableau, const GridOptions& options);

}  // namespace loopfuse::ode
