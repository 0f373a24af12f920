#pragma once

#include "kernels/routines.h"

// The routines of routines.h for a loop whose lanes are rows of the batch: each lane has a matrix
// of its own, so these are the plain algorithms, on vectors in the place of numbers.
namespace lf {

template <class V, class T>
struct MatrixInLanes {
  T* data;
  Index row, column, lane;  // strides

  auto operator()(Index i, Index j) const {
    return V::load(data + i * row + j * column, lane, V::count);
  }

  template <class Vector>
  void set(Index i, Index j, Vector value) const {
    store(data + i * row + j * column, value);
  }
};

template <class V, int N, int K, class T>
void cholesky(MatrixInLanes<V, T> a, MatrixInLanes<V, T> factor, const Frame& frame) {
  for (int k = 0; k < N; ++k) {
    const auto reduced = [&](int i) {
      auto rest = a(i, k);
      for (int j = 0; j < k; ++j) {
        rest = fma(-factor(i, j), factor(k, j), rest);
      }
      return rest;
    };
    const auto pivot = reduced(k);
    if (any(invert(pivot > abs(a(k, k)) * lost_pivot<N>(T(1))))) {
      *frame.fault = Fault::SingularMatrix;
    }
    const auto root = sqrt(pivot);
    const auto scale = 1 / root;
    factor.set(k, k, root);
    for (int i = k + 1; i < N; ++i) {
      factor.set(k, i, V::splat(T(0)));
      factor.set(i, k, reduced(i) * scale);
    }
  }
}

/// Each lane swaps row `k` with its own best row.
template <int N, class Vector>
void choose_pivot(Vector (&rows)[N][N + 1], int k) {
  Vector largest = abs(rows[k][k]);
  Vector best = splat<Vector>(k);
  for (int i = k + 1; i < N; ++i) {
    const auto is_larger = abs(rows[i][k]) > largest;
    best = is_larger ? splat<Vector>(i) : best;
    largest = is_larger ? abs(rows[i][k]) : largest;
  }
  for (int i = k + 1; i < N; ++i) {
    const auto is_best = best == splat<Vector>(i);
    for (int j = 0; j <= N && any(is_best); ++j) {
      const Vector upper = rows[k][j];
      rows[k][j] = is_best ? rows[i][j] : upper;
      rows[i][j] = is_best ? upper : rows[i][j];
    }
  }
}

template <class V, int N, int K, bool MustBeRegular, class T>
void lu(MatrixInLanes<V, T> a, MatrixInLanes<V, T> factors, const Frame& frame) {
  using Vector = decltype(a(0, 0));
  Vector rows[N][N + 1];  // each ends in the number of the row of `a` that it stands for
  for (int i = 0; i < N; ++i) {
    for (int j = 0; j < N; ++j) {
      rows[i][j] = a(i, j);
    }
    rows[i][N] = splat<Vector>(i);
  }
  for (int k = 0; k < N; ++k) {
    choose_pivot<N>(rows, k);
    Vector cancelled{};
    for (int j = 0; j < N; ++j) {
      factors.set(k, j, rows[k][j]);
      cancelled += j < k ? abs(rows[k][j] * rows[j][k]) : Vector{};
    }
    factors.set(N, k, rows[k][N]);
    const Vector pivot = rows[k][k];
    if (MustBeRegular && any(abs(pivot) <= cancelled * lost_pivot<N>(T(1)))) {
      *frame.fault = Fault::SingularMatrix;
    }
    for (int i = k + 1; i < N; ++i) {
      rows[i][k] = pivot == 0 ? Vector{} : rows[i][k] / pivot;
      for (int j = k + 1; j < N; ++j) {
        rows[i][j] = fma(-rows[i][k], rows[k][j], rows[i][j]);
      }
    }
  }
}

/// Turns right-hand sides into the solutions for one triangle of `a`.
template <int N, int K, bool IsUpper, bool HasUnitDiagonal, class M>
void solve_each(M a, M x) {
  for (int done = 0; done < N; ++done) {
    const int i = IsUpper ? N - 1 - done : done;
    for (int column = 0; column < K; ++column) {
      auto rest = x(i, column);
      for (int k = IsUpper ? i + 1 : 0; k < (IsUpper ? N : i); ++k) {
        rest = fma(-a(i, k), x(k, column), rest);
      }
      x.set(i, column, HasUnitDiagonal ? rest : rest / a(i, i));
    }
  }
}

template <class V, int N, int K, bool IsUpper, class T>
void substitute(MatrixInLanes<V, T> a, MatrixInLanes<V, T> sides, MatrixInLanes<V, T> result,
                const Frame& /*frame*/) {
  for (int i = 0; i < N; ++i) {
    for (int column = 0; column < K; ++column) {
      result.set(i, column, sides(i, column));
    }
  }
  solve_each<N, K, IsUpper, false>(a, result);
}

/// Row `i` of `to` becomes row `order[i]` of `from`; or, `Back`, the other way round.
template <int N, int K, bool Back, class M>
void reorder(M factors, M from, M to) {
  using Vector = decltype(from(0, 0));
  for (int column = 0; column < K; ++column) {
    Vector old[N];
    for (int i = 0; i < N; ++i) {
      old[i] = from(i, column);
    }
    for (int i = 0; i < N; ++i) {
      Vector chosen{};
      for (int j = 0; j < N; ++j) {
        chosen = factors(N, Back ? j : i) == splat<Vector>(Back ? i : j) ? old[j] : chosen;
      }
      to.set(i, column, chosen);
    }
  }
}

template <class V, int N, int K, bool IsTransposed, class T>
void lu_solve(MatrixInLanes<V, T> /*matrix*/, MatrixInLanes<V, T> factors,
              MatrixInLanes<V, T> sides, MatrixInLanes<V, T> result, const Frame& frame) {
  if constexpr (IsTransposed) {
    const MatrixInLanes<V, T> transposed{factors.data, factors.column, factors.row, factors.lane};
    substitute<V, N, K, false>(transposed, sides, result, frame);
    solve_each<N, K, true, true>(transposed, result);
    reorder<N, K, true>(factors, result, result);
  } else {
    reorder<N, K, false>(factors, sides, result);
    solve_each<N, K, false, true>(factors, result);
    solve_each<N, K, true, false>(factors, result);
  }
}

}  // namespace lf
