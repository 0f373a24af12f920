#pragma once

#include "kernels/abi.h"

namespace loopfuse::cpu {

/// Writes the positions of the first keys in order.
///
/// The order of equal keys decides where their gradients go. PyTorch leaves that to the C++
/// library's algorithms, so this calls the same ones, under the same conditions.
void sort(const lf::Sorting& sorting, const void* keys, lf::Index* positions);

}  // namespace loopfuse::cpu
