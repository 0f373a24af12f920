#pragma once

#include "kernels/abi.h"

namespace lf {

/// What one thread brings to a product.
struct Share {
  Member member;
  char* scratch;   // kProductScratchBytes, aligned for vectors
  bool backwards;  // alternates, so that a pass over weights starts with those still in cache
};

constexpr Index kProductScratchBytes = Index{1} << 20;

/// Rows of a packed matrix are padded to a multiple of this, whatever the instruction set.
constexpr Index kPackedRowBytes = 64;

using ProductKernel = void(const Frame&, const Product&, Steps, const Share&);

// product.cpp is built once for each instruction set.
ProductKernel baseline_products;
ProductKernel avx2_products;
ProductKernel avx512_products;

}  // namespace lf
