#pragma once

#include "kernels/device_tasks.h"

// What a cooperative grid needs. Each block keeps some columns of every weight in shared memory,
// and computes those columns of the product for all rows.
namespace lf {

/// Only for a cooperative launch, in which all blocks run at once.
struct GridBarrier {
  unsigned long long* arrivals;
  unsigned long long expected = 0;

  LF_DEVICE void wait() {
    expected += gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();  // publishes the block's writes
      atomicAdd(arrivals, 1ULL);
      while (*static_cast<volatile unsigned long long*>(arrivals) < expected) {
        __nanosleep(20);
      }
      __threadfence();  // lets the block see those of the others
    }
    __syncthreads();
  }
};

/// This block's share of `n` columns. It may be empty.
LF_DEVICE Range own_columns(Index n, Index per_block) {
  const Index first = minimum(blockIdx.x * per_block, n);
  return {first, minimum(first + per_block, n)};
}

/// Each column becomes contiguous, so that the lanes of a warp read different banks.
template <class T>
LF_DEVICE void keep_columns(Array kept, Array packed, Index k, Index n, Index per_block) {
  const Range columns = own_columns(n, per_block);
  for (Index item = threadIdx.x; item < k * size(columns); item += blockDim.x) {
    Index l = item;
    const Index j = take(l, size(columns));
    at<T>(kept, 0, 0)[j * k + l] = at<T>(packed, 0, 0)[l * n + columns.first + j];
  }
}

constexpr int kTile = 4;

/// Gives lanes 2i and 2i + 1 the total of `sums[i]` over the warp. In each round a lane hands half
/// of its sums to another, which takes 16 shuffles where a fold for each sum would take 80.
template <class T>
LF_DEVICE T add_across_warp(T (&sums)[16]) {
  constexpr unsigned kAllLanes = 0xffffffffU;
#pragma unroll
  for (int half = 8; half > 0; half /= 2) {
    const bool keeps_upper = (threadIdx.x & (2 * half)) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const T kept = keeps_upper ? sums[half + i] : sums[i];
      const T given = keeps_upper ? sums[i] : sums[half + i];
      sums[i] = kept + __shfl_xor_sync(kAllLanes, given, 2 * half);
    }
  }
  return sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 1);
}

/// A warp computes a tile of rows and columns, with the sum over k dealt out among its lanes. A
/// tile that overhangs repeats the last row or column, and drops those results.
template <class T>
LF_DEVICE void multiply_tile(const Product& p, Array a, const T* kept, Array c, Index t, Range rows,
                             Range columns) {
  using Warp = Lanes<32>;
  T sums[kTile * kTile] = {};
  for (Index l = Warp::lane(); l < p.k; l += Warp::count) {
    T left[kTile];
    T right[kTile];
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      left[i] = at<T>(a, t, minimum(rows.first + i, rows.last - 1))[offset_of(p.a, 0, 0, l)];
      right[i] = kept[minimum(i, size(columns) - 1) * p.k + l];
    }
#pragma unroll
    for (int i = 0; i < kTile * kTile; ++i) {
      sums[i] = lf::fma(left[i / kTile], right[i % kTile], sums[i]);
    }
  }
  const T sum = add_across_warp(sums);
  const Index row = rows.first + Warp::lane() / 2 / kTile;
  const Index column = columns.first + Warp::lane() / 2 % kTile;
  if (Warp::lane() % 2 == 0 && row < rows.last && column < columns.last) {
    at<T>(c, t, row)[offset_of(p.c, 0, 0, column)] = sum;
  }
}

/// For a product in which each row of the loop has one row of a.
template <class T>
LF_DEVICE void multiply_columns(const Product& p, Array a, Array kept, Array c, Part part,
                                Index per_block) {
  const Range columns = own_columns(p.n, per_block);
  const Index across = (size(columns) + kTile - 1) / kTile;
  const Index down = (size(part.rows) + kTile - 1) / kTile;
  for (Index tile = threadIdx.x / 32; tile < across * down; tile += blockDim.x / 32) {
    const Index row = tile / across * kTile;
    const Index column = tile % across * kTile;
    multiply_tile(p, a, at<T>(kept, 0, 0) + column * p.k, c, part.steps.first,
                  {part.rows.first + row, part.rows.last}, {columns.first + column, columns.last});
  }
}

}  // namespace lf
