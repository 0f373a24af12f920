#pragma once

#include <span>

#include "cuda/api.h"
#include "kernels/device_abi.h"

namespace loopfuse::cuda {

/// Whether cuBLAS can address the operands: it cannot if they are broadcast, flipped or strided
/// along both axes.
bool suits_cublas(const lf::Product& product);

/// Runs a product that suits cuBLAS over some steps and rows, in as few calls as the strides allow.
/// `arrays` has an entry for each slot.
void multiply(const CublasApi& cublas, Handle handle, const lf::Product& product,
              std::span<const lf::Array> arrays, lf::Part part);

}  // namespace loopfuse::cuda
