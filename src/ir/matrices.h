#pragma once

#include "ir/value.h"
#include "kernels/abi.h"

// Builds the routines on matrices. They take batches, with exactly one batch axis.
namespace loopfuse {

enum class Triangle : uint8_t { Lower, Upper };

constexpr Triangle opposite(Triangle side) {
  return side == Triangle::Lower ? Triangle::Upper : Triangle::Lower;
}

/// For each element of the last two axes, how far above the diagonal it is.
Value diagonal_offsets(Value matrices);
/// Zero beyond the diagonal that is `offset` above the main one. Takes any batch axes.
Value triangle(Value matrices, Triangle side, int64_t offset = 0);

/// The first `count` positions along the last axis, once sorted. NaN counts as the largest.
Value order(Value keys, int64_t count, lf::Ordering ordering, bool is_descending);

/// A matrix that is not positive definite is a fault.
Value cholesky(Value matrices);
Value lu(Value matrices, bool must_be_regular);
/// Solves with one triangle of each matrix.
Value substitute(Value matrices, Value right_sides, Triangle read);
/// Solves with each matrix, or its transpose, given its `lu`.
Value lu_solve(Value matrices, Value factors, Value right_sides, bool is_transposed);

}  // namespace loopfuse
