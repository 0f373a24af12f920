#pragma once

#include "kernels/abi.h"

// What a kernel calls to share one task among the threads of its team.
namespace loopfuse::cpu {

void multiply(const lf::Frame& frame, const lf::Product& product, lf::Steps steps);

/// Gradients that vanish over many steps would fill the products with denormal numbers.
void multiply_gradients(const lf::Frame& frame, const lf::Product& product, lf::Steps steps);

void share(const lf::Frame& frame, void (*nest)(const lf::Frame&, lf::Steps, lf::Member),
           lf::Steps steps, lf::Index work);

}  // namespace loopfuse::cpu
