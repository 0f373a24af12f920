#pragma once

#include "kernels/lanes.h"

// Factorisations, solves and sorting, each of one small matrix. A GPU has device_lanes.h in the
// place of lanes.h, so where a CPU works on a vector of columns, a GPU thread works on one.
//
// All are called alike. Template arguments: the Lanes `V`, the widths `N` of the first operand and
// `K` of the result, and the op's attributes. Then the operands, the result, the first column that
// this call is to take (if the work is divided by columns), and the frame.
namespace lf {

template <class T>
struct Matrix {
  T* data;
  Index row, column;  // strides

  LF_ROUTINE T& operator()(Index i, Index j) const { return data[i * row + j * column]; }
};

/// Rows of whole vectors, which are changed in place.
template <class V, class T, int N>
struct WorkingRows {
  static constexpr int kWidth = (N + V::count - 1) / V::count * V::count;

  alignas(sizeof(T) * V::count) T rows[N][kWidth] = {};

  /// rows[to] -= factor * rows[from], from column `first` on. Earlier columns may be spoilt.
  LF_ROUTINE void subtract(int to, T factor, int from, int first) {
    for (int j = first - first % V::count; j < N; j += V::count) {
      const auto rest = lf::fma(V::splat(-factor), V::load(&rows[from][j], 1, V::count),
                                V::load(&rows[to][j], 1, V::count));
      V::template store<Assign>(&rows[to][j], 1, V::count, rest);
    }
  }
};

template <class T>
LF_ROUTINE T magnitude(T x) {
  return x < 0 ? -x : x;
}

/// The largest pivot that may be nothing but the rounding of terms that add up to `size`. Whether
/// LAPACK finds such a matrix singular is for it to say, so this is a fault too.
template <int N, class T>
LF_ROUTINE T lost_pivot(T size) {
  return size * static_cast<T>(N * (sizeof(T) == 4 ? 0x1p-24 : 0x1p-53));
}

template <class V, int N, int K, class T, class Run>
LF_ROUTINE void cholesky(Matrix<T> a, Matrix<T> factor, Index /*column*/, const Run& run) {
  WorkingRows<V, T, N> work;  // the transpose, whose rows are the factor's columns
  for (int i = 0; i < N; ++i) {
    for (int j = i; j < N; ++j) {
      work.rows[i][j] = a(j, i);
    }
  }
  for (int k = 0; k < N; ++k) {
    const T pivot = work.rows[k][k];
    if (!(pivot > lost_pivot<N>(magnitude(a(k, k))))) {
      *run.fault = Fault::SingularMatrix;
    }
    const T root = lf::sqrt(pivot);
    const T scale = 1 / root;
    const T inverse = 1 / pivot;
    factor(k, k) = root;
    for (int i = k + 1; i < N; ++i) {
      factor(k, i) = 0;
      factor(i, k) = work.rows[k][i] * scale;
      work.subtract(i, work.rows[k][i] * inverse, k, i);
    }
  }
}

/// With partial pivoting. Row `N` of the result says which row of `a` each of the others stands
/// for.
template <class V, int N, int K, bool MustBeRegular, class T, class Run>
LF_ROUTINE void lu(Matrix<T> a, Matrix<T> factors, Index /*column*/, const Run& run) {
  WorkingRows<V, T, N> work;  // rows stay in place, and `order` is swapped
  T multipliers[N][N];
  int order[N];
  for (int i = 0; i < N; ++i) {
    order[i] = i;
    for (int j = 0; j < N; ++j) {
      work.rows[i][j] = a(i, j);
    }
  }
  for (int k = 0; k < N; ++k) {
    int best = k;
    for (int i = k + 1; i < N; ++i) {
      best = magnitude(work.rows[order[i]][k]) > magnitude(work.rows[order[best]][k]) ? i : best;
    }
    const int source = order[best];
    order[best] = order[k];
    factors(N, k) = static_cast<T>(source);

    T cancelled = 0;
    for (int j = 0; j < k; ++j) {
      factors(k, j) = multipliers[source][j];
      cancelled += magnitude(multipliers[source][j] * factors(j, k));
    }
    for (int j = k; j < N; ++j) {
      factors(k, j) = work.rows[source][j];
    }
    const T pivot = work.rows[source][k];
    if (MustBeRegular && magnitude(pivot) <= lost_pivot<N>(cancelled)) {
      *run.fault = Fault::SingularMatrix;
    }
    for (int i = k + 1; i < N; ++i) {
      const T multiplier = pivot == 0 ? 0 : work.rows[order[i]][k] / pivot;
      multipliers[order[i]][k] = multiplier;
      work.subtract(order[i], multiplier, source, k + 1);
    }
  }
}

/// Turns right-hand sides into the solutions for one triangle of `a`.
template <class V, bool IsUpper, bool HasUnitDiagonal, class T, class Lanes, int N>
LF_ROUTINE void solve_in_place(Matrix<T> a, Lanes (&x)[N]) {
  for (int done = 0; done < N; ++done) {
    const int k = IsUpper ? N - 1 - done : done;
    if constexpr (!HasUnitDiagonal) {
      x[k] = x[k] / V::splat(a(k, k));
    }
    for (int i = IsUpper ? 0 : k + 1; i < (IsUpper ? k : N); ++i) {
      x[i] = lf::fma(V::splat(-a(i, k)), x[k], x[i]);
    }
  }
}

template <class V, int K>
LF_ROUTINE Index columns_from(Index column) {
  return K - column < V::count ? K - column : V::count;
}

template <class V, int N, int K, bool IsUpper, class T, class Run>
LF_ROUTINE void substitute(Matrix<T> a, Matrix<T> sides, Matrix<T> result, Index column,
                           const Run& /*run*/) {
  const Index lanes = columns_from<V, K>(column);
  decltype(V::splat(T{})) x[N];
  for (int i = 0; i < N; ++i) {
    x[i] = V::load(&sides(i, column), sides.column, lanes);
  }
  solve_in_place<V, IsUpper, false>(a, x);
  for (int i = 0; i < N; ++i) {
    V::template store<Assign>(&result(i, column), result.column, lanes, x[i]);
  }
}

template <class V, int N, int K, bool IsTransposed, class T, class Run>
LF_ROUTINE void lu_solve(Matrix<T> /*matrix*/, Matrix<T> factors, Matrix<T> sides, Matrix<T> result,
                         Index column, const Run& /*run*/) {
  const Index lanes = columns_from<V, K>(column);
  decltype(V::splat(T{})) x[N];
  for (int i = 0; i < N; ++i) {
    const auto from = IsTransposed ? i : static_cast<int>(factors(N, i));
    x[i] = V::load(&sides(from, column), sides.column, lanes);
  }
  const Matrix<T> transposed{factors.data, factors.column, factors.row};
  solve_in_place<V, false, !IsTransposed>(IsTransposed ? transposed : factors, x);
  solve_in_place<V, true, IsTransposed>(IsTransposed ? transposed : factors, x);
  for (int i = 0; i < N; ++i) {
    const auto to = IsTransposed ? static_cast<int>(factors(N, i)) : i;
    V::template store<Assign>(&result(to, column), result.column, lanes, x[i]);
  }
}

template <class V, int N, int K, int Ties, bool IsDescending, class T, class Run>
LF_ROUTINE void order(Matrix<T> keys, Matrix<Index> positions, [[maybe_unused]] Index column,
                      [[maybe_unused]] const Run& run) {
#ifdef LF_DEVICE
  // Each thread counts the keys that come before its own. PyTorch has no order of ties here.
  const auto is_below = [](T a, T b) { return a < b || (a == a && b != b); };
  const T own = keys(0, column);
  Index rank = 0;
  for (Index j = 0; j < N; ++j) {
    const bool is_earlier = IsDescending ? is_below(own, keys(0, j)) : is_below(keys(0, j), own);
    const bool is_later = IsDescending ? is_below(keys(0, j), own) : is_below(own, keys(0, j));
    rank += is_earlier || (!is_later && j < column) ? 1 : 0;
  }
  if (rank < K) {
    positions(0, rank) = column;
  }
#else
  constexpr bool is_float = T(0.5) != 0;
  run.sort({static_cast<Ordering>(Ties), IsDescending, is_float, sizeof(T), N, keys.column, K},
           keys.data, positions.data);
#endif
}

#ifdef LF_DEVICE

/// The first position from `first` up to `last` whose key is not below `query`.
LF_ROUTINE Index lower_bound(Matrix<Index> keys, Index first, Index last, Index query) {
  while (first < last) {
    const Index middle = (first + last) / 2;
    if (keys(0, middle) < query) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

/// Each key moves up by the number of smaller ones in the other run of its pair.
template <class V, int N, int K, Index Length, class Run>
LF_ROUTINE void merge(Matrix<Index> keys, Matrix<Index> merged, Index column, const Run& /*run*/) {
  const Index pair = column - column % (2 * Length);
  const Index other = minimum((column / Length ^ 1) * Length, N);
  const Index key = keys(0, column);
  const Index smaller = lower_bound(keys, other, minimum(other + Length, N), key) - other;
  merged(0, pair + column % Length + smaller) = key;
}

template <class V, int N, int K, class Run>
LF_ROUTINE void search(Matrix<Index> keys, Matrix<Index> queries, Matrix<Index> counts,
                       Index column, const Run& /*run*/) {
  counts(0, column) = lower_bound(keys, 0, N, queries(0, column));
}

/// One call gives one element of the result. `How` is a loopfuse::Combine.
template <class V, int N, int K, int How, class T, class Run>
LF_ROUTINE void segments(Matrix<T> rows, Matrix<Index> order, Matrix<Index> starts,
                         Matrix<T> result, Index element, const Run& /*run*/) {
  constexpr int kAdd = 1, kMax = 2, kMultiply = 3;
  const Index row = element / K;
  const Index column = element % K;
  const T lowest = T(0.5) != 0 ? T(-infinity()) : T(-kLargestIndex);
  T total = How == kMax ? lowest : T(How == kMultiply);
  const Index last = starts(0, row + 1);
#pragma unroll 8
  for (Index i = starts(0, row); i < last; ++i) {
    const T term = rows(order(0, i), column);
    total = How == kAdd        ? total + term
            : How == kMax      ? maximum(total, term)
            : How == kMultiply ? total * term
                               : term;
  }
  result(row, column) = total;
}

#endif

}  // namespace lf
