// Solves, inverses, factors and determinants of small matrices.
//
// A matrix that cannot be factorised is a fault, after which PyTorch runs the steps. So the status
// that some of these ops return is always zero.

#include "ir/matrices.h"
#include "lower/composites.h"
#include "lower/own_gradient.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// The first argument of that name that the overload has, as square matrices.
Value square(const Arguments& c, Arguments::Name name) {
  constexpr int64_t kLargestSide = 64;  // beyond it, LAPACK's blocked algorithms should win
  const Value matrices = c.tensor(c.has(name) ? name : "self");
  if (matrices.size(-1) > kLargestSide || !is_float(matrices.dtype())) {
    c.refuse("large matrices");
  }
  return matrices;
}

Shape batch_of(Value matrices) { return extents(matrices.shape(), 0, matrices.rank() - 2); }
Value batched(Value matrices) { return as_batch(matrices, batch_of(matrices)); }

Value identities(Value like) {
  return broadcast(cast(equal(diagonal_offsets(like), 0), like.dtype()), like.shape());
}

/// Zeros that depend on the factors, so that whatever checks them keeps the factorisation alive.
/// The last element of a Cholesky factor, and of an Lu, is never negative.
Value status(Value factors, const Shape& batch) {
  const Value last = slice(slice(factors, 1, factors.size(1) - 1, 1), 2, factors.size(2) - 1, 1);
  return reshape(cast(last < 0, DType::Int64), batch);
}

/// Takes batches of matrices and of right-hand sides, each with one batch axis.
using Solver = std::function<Value(Value, Value)>;

/// Broadcasts the batches. One matrix takes all the sides as its columns, and is factorised once.
Value solve_each(Value matrices, Value sides, const Solver& solve) {
  const Shape batch = broadcast_shapes(batch_of(matrices), batch_of(sides));
  const Shape shape = joined(batch, {sides.size(-2), sides.size(-1)});
  sides = as_batch(sides, batch);
  if (element_count(batch_of(matrices)) > 1 || sides.size(0) == 1) {
    return reshape(solve(as_batch(matrices, batch), sides), shape);
  }
  const Value by_row = transpose(sides, 0, 1);
  const Value solved = solve(batched(matrices), unsqueeze(flatten(by_row, 1, 3), 0));
  return reshape(transpose(reshape(solved, by_row.shape()), 0, 1), shape);
}

Value solve_regular(Value matrices, Value sides) {
  return lu_solve(matrices, lu(matrices, /*must_be_regular=*/true), sides, false);
}

/// The solution, and the status.
Values solve(const Arguments& c) {
  const bool is_left = c.flag("left");
  const Value a = is_left ? square(c, "A") : transpose(square(c, "A"));
  const Value b = c.tensor("B");
  const bool are_vectors = b.rank() == 1 || b.shape() == extents(a.shape(), 0, a.rank() - 1);
  const auto turned = [&](Value x) { return is_left ? x : transpose(x); };
  Value factors;
  const Value sides = turned(are_vectors ? unsqueeze(b, b.rank()) : b);
  const Value solution = solve_each(a, sides, [&](Value matrices, Value columns) {
    factors = lu(matrices, /*must_be_regular=*/true);
    return solve_regular(matrices, columns);
  });
  const bool is_repeated = factors.size(0) != element_count(batch_of(a));
  return {reshape(turned(solution), c.result_shape()),
          status(is_repeated ? lu(batched(a), true) : factors, batch_of(a))};
}

Values solve_with_factors(const Arguments& c) {
  const Values solved = solve(c);
  return {solved[0], {}, {}, solved[1]};
}

Values inverse(const Arguments& c) {
  const Value a = square(c, "A");
  return {reshape(solve_regular(batched(a), identities(batched(a))), a.shape()),
          status(lu(batched(a), /*must_be_regular=*/true), batch_of(a))};
}

Value solve_triangle(const Arguments& c, Value matrices, Value sides, bool is_transposed) {
  Triangle read = c.flag("upper") ? Triangle::Upper : Triangle::Lower;
  if (is_transposed) {
    matrices = transpose(matrices);
    read = opposite(read);
  }
  if (c.flag("unitriangular")) {
    matrices = where(equal(diagonal_offsets(matrices), 0), 1, matrices);
  }
  return solve_each(matrices, sides, [&](Value a, Value b) { return substitute(a, b, read); });
}

Value solve_triangular(const Arguments& c) {
  const Value a = square(c, "self");
  return c.flag("left") ? solve_triangle(c, a, c.tensor("B"), false)
                        : transpose(solve_triangle(c, a, transpose(c.tensor("B")), true));
}

Value triangular_solve(const Arguments& c) {
  return solve_triangle(c, square(c, "A"), c.tensor("self"), c.flag("transpose"));
}

/// Turns a lower triangle into the one that the call asks for, or back.
Value facing(const Arguments& c, Value matrices) {
  return c.flag("upper") ? transpose(matrices) : matrices;
}

Values cholesky_factor(const Arguments& c) {
  const Value a = square(c, "self");
  const Value matrices = batched(facing(c, a));
  const Value factor = cholesky(matrices);
  // PyTorch's forward rule takes a tangent as it is, where its gradient is made symmetric.
  const Value uneven = with_gradient(factor, {matrices}, [&](Value gradient) {
    const Value upper = transpose(factor);
    const Value whole = matmul(upper, gradient);
    const Value offsets = diagonal_offsets(whole);
    const Value lower = where(offsets < 0, whole, where(offsets > 0, 0, whole * 0.5));
    const Value half = substitute(upper, lower, Triangle::Upper);
    const Value turned = substitute(upper, transpose(half), Triangle::Upper);
    return Values{c.flag("upper") ? turned : transpose(turned)};
  });
  return {facing(c, reshape(with_tangent_of(factor, uneven), a.shape())),
          status(factor, batch_of(a))};
}

Value solve_factored(Value lower, Value sides) {
  return solve_each(lower, sides, [](Value a, Value b) {
    return substitute(transpose(a), substitute(a, b, Triangle::Lower), Triangle::Upper);
  });
}

/// PyTorch gives a gradient to the whole factor, though it reads only one triangle.
Value solve_with_cholesky(Value lower, Value sides, bool is_in_gradient = false) {
  // No view, which the rule's own views would fold into: a second derivative must find it there.
  const Value solved = solve_factored(lower, sides);
  const Value solution = with_tangent_of(solved, solved);
  return with_gradient(solution, {lower, sides}, [&](Value gradient) {
    const Value of_sides = is_in_gradient ? solve_factored(lower, gradient)
                                          : solve_with_cholesky(lower, gradient, true);
    const Value half = sum_to(product(of_sides, transpose(solution)), lower.shape());
    return Values{-product(half + transpose(half), lower), sum_to(of_sides, sides.shape())};
  });
}

Value cholesky_solve(const Arguments& c) {
  return solve_with_cholesky(facing(c, square(c, "input2")), c.tensor("self"));
}

struct Determinant {
  explicit Determinant(const Arguments& c)
      : matrices(batched(square(c, "A"))), factors(lu(detach(matrices), false)) {
    const int64_t side = matrices.size(1);
    pivots = unsqueeze(slice(flatten(factors, 1, 3), 1, 0, side, side + 1), 1);
    const Value rows = slice(factors, 1, side, 1);
    const Value is_inversion = (transpose(rows) > rows) & (diagonal_offsets(matrices) > 0);
    const Value half = sum(cast(is_inversion, matrices.dtype()), {1, 2}) * 0.5;
    parity = 1 - 4 * (half - floor(half));
  }

  [[nodiscard]] Value inverse_transpose() const {
    return lu_solve(matrices, factors, identities(matrices), /*is_transposed=*/true);
  }

  Value matrices;
  Value factors;
  Value pivots;
  Value parity;  // of the order of rows: 1 or -1
};

/// Like PyTorch's plain backward, it gives a singular matrix a gradient of zero. Any other of
/// PyTorch's takes the adjugate from an SVD.
Value determinant(const Arguments& c) {
  const Determinant parts(c);
  if (parts.matrices.size(1) == 1) {
    return reshape(parts.matrices, c.result_shape());
  }
  const Value value = parts.parity * prod(parts.pivots, {2});
  const auto rule = [&](const Values& given) {
    return Values{where(equal(value, 0), 0, given[0] * value * parts.inverse_transpose())};
  };
  return reshape(with_gradients({value}, {parts.matrices}, rule, Validity::PlainBackward)[0],
                 c.result_shape());
}

Values sign_and_log(const Arguments& c) {
  const Determinant parts(c);
  const Values values{parts.parity * prod(sign(parts.pivots), {2}),
                      sum(log(abs(parts.pivots)), {2})};
  const Values results = with_gradients(values, {parts.matrices}, [&](const Values& gradients) {
    return Values{gradients[1] * parts.inverse_transpose()};
  });
  return {reshape(results[0], c.result_shape()), reshape(results[1], c.result_shape())};
}

Value log_determinant(const Arguments& c) {
  const Values parts = sign_and_log(c);
  return where(parts[0] < 0, std::numeric_limits<double>::quiet_NaN(), parts[1]);
}

}  // namespace

Rules linear_algebra_rules() {
  return {
      {"linalg_solve linalg_solve_ex", solve},
      {"_linalg_solve_ex", solve_with_factors},
      {"linalg_inv linalg_inv_ex inverse", inverse},
      {"linalg_solve_triangular", solve_triangular},
      {"triangular_solve", triangular_solve},
      {"cholesky linalg_cholesky linalg_cholesky_ex", cholesky_factor},
      {"cholesky_solve", cholesky_solve},
      {"det linalg_det _linalg_det", determinant},
      {"slogdet linalg_slogdet _linalg_slogdet", sign_and_log},
      {"logdet", log_determinant},
  };
}

}  // namespace loopfuse
