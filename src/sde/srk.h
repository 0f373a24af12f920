#pragma once

#include "sde/schemes.h"

// Methods of strong order 1.5, from Rößler (2010), Runge-Kutta Methods for the Strong Approximation
// of Solutions of Stochastic Differential Equations. Each gives the next state.
namespace loopfuse::sde {

/// SRA1.
Value additive_srk(const BoundEquation& equation, const Increment& step, Value y);

/// SRID2, which serves for scalar noise too.
Value diagonal_srk(const BoundEquation& equation, const Increment& step, Value y);

}  // namespace loopfuse::sde
