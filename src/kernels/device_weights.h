#pragma once

#include "kernels/device_crew.h"

namespace lf {

/// Some of the sums that a lane has after `add_across_lanes`.
struct Columns {
  int first;
  int count;
};

/// Adds up the first `Count` sums over lanes that are up to twice `Distance` apart. In each round
/// a lane hands half of its sums to another, which takes far fewer shuffles than a fold for each.
template <int Count, int Distance, class T, int N>
LF_DEVICE Columns add_across_lanes(T (&sums)[N], Columns held) {
  if constexpr (Distance == 0) {
    return held;
  } else {
    constexpr int kHalf = (Count + 1) / 2;
    const bool keeps_upper = (threadIdx.x & Distance) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const T upper = kHalf + i < Count ? sums[(kHalf + i) % N] : 0;
      const T kept = keeps_upper ? upper : sums[i];
      sums[i] = kept + __shfl_xor_sync(0xffffffffU, keeps_upper ? sums[i] : upper, Distance);
    }
    held = keeps_upper ? Columns{held.first + kHalf, held.count - kHalf}
                       : Columns{held.first, minimum(held.count, kHalf)};
    return add_across_lanes<kHalf, Distance / 2>(sums, held);
  }
}

/// A thread's part of a weight, which it keeps for all the steps. Loops over it are unrolled, since
/// only a constant index leaves an array in registers.
template <class T, Holding H>
class HeldWeight {
 public:
  LF_DEVICE HeldWeight(Array packed, int block) : packed_(at<T>(packed, 0, 0)), block_(block) {
#pragma unroll
    for (int i = 0; i < H.in_registers; ++i) {
      registers_[i] = from_global(i);
    }
#pragma unroll 8
    for (int i = H.in_registers; i < H.in_registers + H.in_shared; ++i) {
      in_shared(i) = from_global(i);
    }
  }

  /// Each of the `rows` of c becomes that of a times the weight, in this block's columns.
  template <class A, class C>
  LF_DEVICE void multiply(const Product& p, A a, C c, Index t, Range rows) const {
    T terms[H.terms];
    load_terms(terms, p, at<T>(a, t, rows.first));
    for (int done = 0; done < size(rows); ++done) {
      const Index row = rows.first + done;
      const bool is_last = done + 1 == size(rows);
      T sums[H.columns] = {};
      T current[H.terms];
#pragma unroll
      for (int i = 0; i < H.terms; ++i) {
        current[i] = terms[i];
      }
      if (!is_last) {
        load_terms(terms, p, at<T>(a, t, row + 1));  // on its way while this row is worked on
      }
#pragma unroll
      for (int i = 0; i < H.terms * H.columns; ++i) {
        sums[i % H.columns] = lf::fma(current[i / H.columns], element(i), sums[i % H.columns]);
      }
      const int place = done % kRowsPerMeeting;
      hand_over(sums, p, at<T>(c, t, row), place);
      if (kWarps > 1 && (is_last || place + 1 == kRowsPerMeeting)) {
        add_across_warps(p, c, t, {row - place, row + 1});
      }
    }
  }

 private:
  static constexpr int kWarpLanes = H.lanes < 32 ? H.lanes : 32;
  static constexpr int kWarps = H.lanes / kWarpLanes;  // of a group
  static constexpr int kOwnColumns = H.n / H.period * H.positions;
  static constexpr int kSumsPerLane = (H.columns + kWarpLanes - 1) / kWarpLanes;

  static LF_DEVICE int thread() { return threadIdx.x % H.threads; }
  static LF_DEVICE int term(int number) { return number * H.lanes + thread() % H.lanes; }
  static LF_DEVICE int first_column() { return thread() / H.lanes * H.columns; }

  /// The weight's column for one of this block's, or -1 for the padding.
  [[nodiscard]] LF_DEVICE int column_of(int own) const {
    const int position = block_ * H.positions + own % H.positions;
    return own < kOwnColumns && position < H.period ? own / H.positions * H.period + position : -1;
  }

  [[nodiscard]] LF_DEVICE T from_global(int i) const {
    const int l = term(i / H.columns);
    const int j = column_of(first_column() + i % H.columns);
    return l < H.k && j >= 0 ? read(packed_ + j * H.k + l) : 0;
  }

  static LF_DEVICE T& in_shared(int i) {
    return in_shared_memory<T>(H.offset)[(i - H.in_registers) * H.threads + thread()];
  }

  [[nodiscard]] LF_DEVICE T element(int i) const {
    if (i < H.in_registers) {
      return registers_[i];
    }
    return i < H.in_registers + H.in_shared ? in_shared(i) : from_global(i);
  }

  static LF_DEVICE void load_terms(T (&terms)[H.terms], const Product& p, T* row) {
#pragma unroll
    for (int i = 0; i < H.terms; ++i) {
      terms[i] = term(i) < H.k ? row[offset_of(p.a, 0, 0, term(i))] : 0;
    }
  }

  LF_DEVICE void store(const Product& p, T* row, int own, T sum) const {
    if (const int j = column_of(own); j >= 0) {
      row[offset_of(p.c, 0, 0, j)] = sum;
    }
  }

  /// The sums of one warp, for the row at that `place` since the last meeting.
  static LF_DEVICE T* sums_of(int place, int warp) {
    return in_shared_memory<T>(H.sums_offset) + (place * (H.threads / 32) + warp) * H.columns;
  }

  /// Adds up the sums of a warp, and stores them if it is the only one of its group.
  LF_DEVICE void hand_over(T (&sums)[H.columns], const Product& p, T* row, int place) const {
    const Columns held = add_across_lanes<H.columns, kWarpLanes / 2>(sums, {0, H.columns});
#pragma unroll
    for (int i = 0; i < kSumsPerLane; ++i) {
      if (i < held.count && kWarps == 1) {
        store(p, row, first_column() + held.first + i, sums[i]);
      } else if (i < held.count) {
        sums_of(place, thread() / 32)[held.first + i] = sums[i];
      }
    }
  }

  template <class C>
  LF_DEVICE void add_across_warps(const Product& p, C c, Index t, Range rows) const {
    __syncthreads();
    for (int item = thread(); item < size(rows) * kOwnColumns; item += H.threads) {
      const int place = item / kOwnColumns;
      const int own = item % kOwnColumns;
      T sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        sum += sums_of(place, own / H.columns * kWarps + warp)[own % H.columns];
      }
      store(p, at<T>(c, t, rows.first + place), own, sum);
    }
    __syncthreads();
  }

  const T* packed_;
  int block_;
  T registers_[H.in_registers + 1];
};

}  // namespace lf
