#pragma once

#include "kernels/event_math.h"

// Advances affine dynamics, y' = A y + b, to rounding. It sums the exponential's series and never
// diagonalises, so equal or complex eigenvalues are no special case.
namespace lf {

/// A number and its derivative in one direction.
struct Dual {
  double value;
  double tangent;

  Dual operator+(Dual other) const { return {value + other.value, tangent + other.tangent}; }
  Dual operator*(double factor) const { return {value * factor, tangent * factor}; }
};

LF_INLINE Dual multiply_add(Dual a, Dual b, Dual c) {
  return {multiply_add(a.value, b.value, c.value),
          multiply_add(a.value, b.tangent, multiply_add(a.tangent, b.value, c.tangent))};
}

template <class T, int N>
struct Square {
  T at[N][N];

  /// (this * right + this * keep) * scale
  [[nodiscard]] Square times(const Square& right, double keep, double scale) const {
    Square result;
    for (int i = 0; i < N; ++i) {
      LF_UNROLL
      for (int j = 0; j < N; ++j) {
        T sum = at[i][j] * keep;
        LF_UNROLL
        for (int k = 0; k < N; ++k) {
          sum = multiply_add(at[i][k], right.at[k][j], sum);
        }
        result.at[i][j] = sum * scale;
      }
    }
    return result;
  }
};

// Times in units of 1 / |A|, and the terms of the series that reach rounding for them.
constexpr double kLongestSeries = 2;
constexpr int kMostTerms = 23;
constexpr double kShortSeries = 0.125;
constexpr int kFewestTerms = 10;

struct Reciprocals {
  double of[kMostTerms + 1] = {};
  double of_factorial[kMostTerms + 1] = {1};
  constexpr Reciprocals() {
    for (int k = 1; k <= kMostTerms; ++k) {
      of[k] = 1.0 / k;
      of_factorial[k] = of_factorial[k - 1] / k;
    }
  }
};
constexpr Reciprocals kReciprocals;

/// The same for most gaps in a busy network: fewer terms would save less than a mispredicted loop.
LF_INLINE int terms_for(double size) {
  static constexpr int kByOctave[] = {kMostTerms, 18, 14, 12, kFewestTerms};
  return kByOctave[min(1023 - (__builtin_bit_cast(Index, size) >> 52), 4)];
}

/// exp(M t) - I by scaling and squaring. Leaving I out keeps the digits of slow modes.
template <class T, int N>
static Square<T, N> exponential_change(Square<T, N> m, double time, double norm) {
  int halvings = 0;
  for (; norm * time > kShortSeries; ++halvings) {
    time /= 2;
  }
  for (auto& row : m.at) {
    for (T& entry : row) {
      entry = entry * time;
    }
  }
  Square<T, N> change = {};
  for (int k = kFewestTerms; k > 0; --k) {
    change = m.times(change, 1, kReciprocals.of[k]);
  }
  for (; halvings > 0; --halvings) {
    change = change.times(change, 2, 1);
  }
  return change;
}

template <class Model>
class ExactFlow {
  static constexpr int E = Model::kMoving;
  static constexpr int C = Model::kConditions;

  struct Matrix {
    double at[E][E + 1];  // A, then b
    double norm;

    [[nodiscard, gnu::always_inline]] Matrix times(double factor) const {
      Matrix result;
      LF_UNROLL
      for (int i = 0; i < E; ++i) {
        LF_UNROLL
        for (int j = 0; j <= E; ++j) {
          result.at[i][j] = at[i][j] * factor;
        }
      }
      result.norm = norm * factor;
      return result;
    }
  };

 public:
  static constexpr int kRecorded = Model::kStates;

  struct Track {
    double clock;
    double wake;
    double x[kRecorded];
  };

  /// For a time `reach`, the sum of bounds[c][j] |y''[j]| now exceeds condition c's curvature.
  struct System {
    Matrix matrix;
    double reach;
    double normals[C][E];
    double bounds[C][E];
  };

  static void begin(Track& /*track*/, const Limits& /*limits*/) {}

  static void prepare(System& system, Point at) {
    system.matrix = matrix_at(at);
    system.reach = kNever;
    Model::normals(at, system.normals[0]);
    for (int c = 0; c < C; ++c) {
      system.reach =
          smaller(system.reach, bound(system.matrix, system.normals[c], system.bounds[c]));
    }
  }

  LF_INLINE void advance(Track& track, const System& system, double time) {
    const double elapsed = time - track.clock;
    double y[E];
    gather(y, track.x);
    if (system.matrix.norm * elapsed < kLongestSeries) {
      const Matrix scaled = system.matrix.times(elapsed);
      double term[E];
      apply<true>(scaled, y, term);
      add_series<false>(scaled, term, y);
      scatter(track.x, y);
    } else {
      leap(system.matrix, y, elapsed, track.x);
    }
    track.clock = time;
  }

  /// A time before which no condition changes sign: the old one, if that still holds.
  LF_INLINE double plan(Track& track, const System& system, const double* /*parameters*/,
                        const double* conditions, const Limits& limits) {
    double y[E];
    double velocity[E];
    double acceleration[E];
    gather(y, track.x);
    apply<true>(system.matrix, y, velocity);
    apply<false>(system.matrix, velocity, acceleration);
    const double left = smaller(track.wake, limits.t_end) - track.clock;
    bool holds = left > 0 && left <= system.reach;
    double slopes[C];
    double bends[C];
    LF_UNROLL
    for (int c = 0; c < C; ++c) {
      slopes[c] = (conditions[c] < 0 ? 1 : -1) * dot<E>(system.normals[c], velocity);
      bends[c] = dot_of_magnitudes<E>(system.bounds[c], acceleration);
      holds &= left * (slopes[c] + bends[c] * left / 2) < magnitude(conditions[c]);
    }
    if (holds) {
      return track.wake;
    }
    double step = system.reach;
    for (int c = 0; c < C; ++c) {
      if (!(bends[c] < kNever)) {
        return kFailed;
      }
      // Aim a rounding error past zero, so that the sign does change.
      const double norm = system.matrix.norm;
      const double scale = dot_of_magnitudes<E>(system.normals[c], y) +
                           (bends[c] > 0 ? bends[c] / (norm * norm) : 0);
      const double gap = magnitude(conditions[c]) + kRounding * scale;
      if (gap < kNever && (slopes[c] != 0 || !is_level(system, c, acceleration))) {
        step = smaller(step, safe_step(gap, slopes[c], bends[c]));
      }
    }
    return later(track.clock, step);
  }

  /// Takes the adjoint in `sink.x`, and its `drift`, from `end` back to `begin`, when the state was
  /// `at.x`.
  LF_INLINE bool pull_back(Point at, double begin, double end, const Population& population,
                           Sink sink, double& drift) {
    const Matrix matrix = matrix_at(at);
    const double elapsed = end - begin;
    const bool wants_matrix = population.wants_parameters || Model::kSystemReadsState;
    double y[E];
    double adjoint[E];
    double gradient[E][E + 1] = {};
    gather(y, at.x);
    gather(adjoint, sink.x);
    if (matrix.norm * elapsed >= kLongestSeries) {
      leap_back(matrix, y, elapsed, adjoint, wants_matrix ? gradient : nullptr);
    } else if (wants_matrix) {
      series_back(matrix, y, elapsed, adjoint, gradient);
    } else {
      const Matrix scaled = matrix.times(elapsed);
      double term[E];
      apply<false, true>(scaled, adjoint, term);
      add_series<true>(scaled, term, adjoint);
    }
    scatter(sink.x, adjoint);
    drift = drift_of<Model>(at, sink.x);
    if (wants_matrix) {
      Model::system_vjp(at, gradient[0], sink);
    }
    return true;
  }

 private:
  LF_INLINE void gather(double* y, const double* x) {
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      y[i] = x[Model::kMovingStates[i]];
    }
  }

  LF_INLINE void scatter(double* x, const double* y) {
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      x[Model::kMovingStates[i]] = y[i];
    }
  }

  LF_INLINE bool couples(int i, int j) { return Model::kCouples[i * (E + 1) + j]; }

  LF_INLINE Matrix matrix_at(Point at) {
    Matrix matrix;
    Model::system(at, matrix.at[0]);
    matrix.norm = 0;
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      double sum = 0;
      LF_UNROLL
      for (int j = 0; j < E; ++j) {
        sum += magnitude(matrix.at[i][j]);
      }
      matrix.norm = larger(matrix.norm, sum);
    }
    return matrix;
  }

  template <bool WithOffset, bool Transposed = false>
  LF_INLINE void apply(const Matrix& matrix, const double* y, double* result) {
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      double sum = WithOffset && couples(i, E) ? matrix.at[i][E] : 0;
      // The diagonal goes last: it is on the chain of dependencies from term to term.
      LF_UNROLL
      for (int turn = 1; turn <= E; ++turn) {
        const int j = (i + turn) % E;
        const int row = Transposed ? j : i;
        const int column = Transposed ? i : j;
        sum = couples(row, column) ? multiply_add(matrix.at[row][column], y[j], sum) : sum;
      }
      result[i] = sum;
    }
  }

  /// Whether a condition with no slope stays level for ever, as the difference of two equal states
  /// does. The bound on its curvature misses that, and would allow only tiny steps.
  [[gnu::noinline]] static bool is_level(const System& system, int c, const double* acceleration) {
    double derivative[E];
    copy<E>(derivative, acceleration);
    for (int order = 2; order <= E; ++order) {
      if (dot<E>(system.normals[c], derivative) != 0) {
        return false;
      }
      double next[E];
      apply<false>(system.matrix, derivative, next);
      copy<E>(derivative, next);
    }
    return true;
  }

  /// Adds to `y` the series whose first term is `term`. Unlike Horner's rule, it keeps the factors
  /// off the chain of dependencies from term to term, which halves its length.
  template <bool Transposed>
  LF_INLINE void add_series(const Matrix& scaled, double* term, double* y) {
    double change[E];
    copy<E>(change, term);
    LF_UNROLL
    for (int k = 2; k <= kFewestTerms; ++k) {
      add_term<Transposed>(scaled, k, term, change);
    }
    for (int k = kFewestTerms + 1; k <= terms_for(scaled.norm); ++k) {
      add_term<Transposed>(scaled, k, term, change);
    }
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      y[i] += change[i];
    }
  }

  template <bool Transposed>
  LF_INLINE void add_term(const Matrix& scaled, int k, double* term, double* sum) {
    double next[E];
    apply<false, Transposed>(scaled, term, next);
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      term[i] = next[i];
      sum[i] = multiply_add(kReciprocals.of_factorial[k], next[i], sum[i]);
    }
  }

  LF_INLINE void horner_step(const Matrix& matrix, const double* y, double factor, double* sum) {
    double rate[E];
    apply<true>(matrix, sum, rate);
    LF_UNROLL
    for (int i = 0; i < E; ++i) {
      sum[i] = multiply_add(factor, rate[i], y[i]);
    }
  }

  /// The series by Horner's rule, differentiated in reverse.
  LF_INLINE void series_back(const Matrix& matrix, const double* y, double elapsed, double* adjoint,
                             double (*gradient)[E + 1]) {
    const int terms = terms_for(matrix.norm * elapsed);
    double sums[kMostTerms + 1][E];
    double sum[E];
    copy<E>(sum, y);
    for (int k = terms; k > 0; --k) {
      copy<E>(sums[k], sum);
      horner_step(matrix, y, elapsed * kReciprocals.of[k], sum);
    }
    double term[E];
    copy<E>(term, adjoint);
    for (int k = 1; k <= terms; ++k) {
      double next[E] = {};
      LF_UNROLL
      for (int i = 0; i < E; ++i) {
        const double scaled = term[i] * (elapsed * kReciprocals.of[k]);
        LF_UNROLL
        for (int j = 0; j < E; ++j) {
          if (couples(i, j)) {
            next[j] = multiply_add(matrix.at[i][j], scaled, next[j]);
            gradient[i][j] = multiply_add(scaled, sums[k][j], gradient[i][j]);
          }
        }
        gradient[i][E] += scaled;
      }
      LF_UNROLL
      for (int i = 0; i < E; ++i) {
        term[i] = next[i];
        adjoint[i] += next[i];
      }
    }
  }

  /// The matrix that acts on (y, 1).
  static Square<double, E + 1> augmented(const Matrix& matrix) {
    Square<double, E + 1> square = {};
    for (int i = 0; i < E; ++i) {
      copy<E + 1>(square.at[i], matrix.at[i]);
    }
    return square;
  }

  [[gnu::noinline]] static void leap(const Matrix& matrix, const double* y, double elapsed,
                                     double* x) {
    const auto change = exponential_change(augmented(matrix), elapsed, matrix.norm);
    for (int i = 0; i < E; ++i) {
      x[Model::kMovingStates[i]] += dot<E>(change.at[i], y) + change.at[i][E];
    }
  }

  /// The matrix's gradient is the exponential's derivative along (y, 1) adjoint^T, transposed.
  [[gnu::noinline]] static void leap_back(const Matrix& matrix, const double* y, double elapsed,
                                          double* adjoint, double (*gradient)[E + 1]) {
    Square<double, E + 1> square = augmented(matrix);
    if (gradient == nullptr) {
      square = exponential_change(square, elapsed, matrix.norm);
    } else {
      Square<Dual, E + 1> dual;
      for (int i = 0; i <= E; ++i) {
        for (int j = 0; j <= E; ++j) {
          dual.at[i][j] = {square.at[i][j], j < E ? (i < E ? y[i] : 1) * adjoint[j] : 0};
        }
      }
      dual = exponential_change(dual, elapsed, matrix.norm);
      for (int i = 0; i < E; ++i) {
        for (int j = 0; j <= E; ++j) {
          square.at[i][j] = dual.at[i][j].value;
          gradient[i][j] = dual.at[j][i].tangent;
        }
      }
    }
    double given[E];
    copy<E>(given, adjoint);
    for (int i = 0; i < E; ++i) {
      for (int j = 0; j < E; ++j) {
        adjoint[j] += square.at[i][j] * given[i];
      }
    }
  }

  /// How fast the other states can raise the weighted sum of magnitudes, per unit of state j.
  static double inflow(const Matrix& matrix, const double* weights, int j) {
    double sum = 0;
    for (int i = 0; i < E; ++i) {
      sum += i == j ? 0 : weights[i] * magnitude(matrix.at[i][j]);
    }
    return sum;
  }

  /// Seeks the least weights under which that sum grows no faster than `rate`. True if found.
  static bool weigh(const Matrix& matrix, const double* normal, double rate, double* weights) {
    for (int j = 0; j < E; ++j) {
      weights[j] = magnitude(normal[j]);
    }
    bool settled = false;
    for (int round = 0; round <= E && !settled; ++round) {
      settled = true;
      for (int j = 0; j < E; ++j) {
        const double room = rate - matrix.at[j][j];
        const double needed = inflow(matrix, weights, j) / (room > 0 ? room : matrix.norm);
        if (needed > weights[j]) {
          weights[j] = needed;
          settled = false;
        }
      }
    }
    return settled;
  }

  /// y'' obeys the homogeneous system, so a weighted sum of its magnitudes grows at a known rate.
  /// Without feedback between decaying states it never grows, and the bound holds for ever.
  static double bound(const Matrix& matrix, const double* normal, double* weights) {
    if (!weigh(matrix, normal, 0, weights)) {
      weigh(matrix, normal, matrix.norm / 2, weights);
    }
    double rate = 0;
    for (int j = 0; j < E; ++j) {
      if (weights[j] > 0) {
        rate = larger(rate, matrix.at[j][j] + inflow(matrix, weights, j) / weights[j]);
      }
    }
    const bool grows = rate > 1e-9 * matrix.norm;
    for (int j = 0; j < E; ++j) {
      weights[j] *= grows ? 2.72 : 1.002;  // just over the exponential of the span below
    }
    return rate > 0 ? (grows ? 1 : 1e-3) / rate : kNever;
  }
};

}  // namespace lf
