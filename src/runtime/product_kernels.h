#pragma once

#include "kernels/abi.h"

namespace lf {

/// One of several threads that share a product.
struct Share {
  Index member;
  Index members;
  char* scratch;  // kProductScratchBytes, aligned for vectors
};

constexpr Index kProductScratchBytes = Index{1} << 20;

/// Rows of a packed matrix are padded to a multiple of this, whatever the instruction set.
constexpr Index kPackedRowBytes = 64;

using ProductKernel = void(const Frame&, const Product&, Steps, const Share&);

// kernels/product.cpp, built once for each instruction set.
ProductKernel baseline_products;
ProductKernel avx2_products;
ProductKernel avx512_products;

}  // namespace lf
