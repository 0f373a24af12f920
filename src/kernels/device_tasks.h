#pragma once

#include "kernels/device_lanes.h"

extern __shared__ double lf_shared[];

// How GPU threads divide a task, and the tasks that are not nests. Each element of a result has one
// thread that writes it, so no atomics are needed and every run gives the same bits.
namespace lf {

/// The threads that share a task. Each takes every `size`-th item, from `rank` on.
struct Team {
  Index rank;
  Index size;
};

LF_DEVICE Team this_block() { return {threadIdx.x, blockDim.x}; }

LF_DEVICE Team this_grid() {
  const Index threads = blockDim.x;
  return {blockIdx.x * threads + threadIdx.x, gridDim.x * threads};
}

LF_DEVICE Index size(Range range) { return range.last - range.first; }
LF_DEVICE Range only(Index position) { return {position, position + 1}; }

/// Splits the innermost coordinate off the number of an item.
LF_DEVICE Index take(Index& rest, Index extent) {
  const Index coordinate = rest % extent;
  rest /= extent;
  return coordinate;
}

LF_DEVICE Index take(Index& rest, Range range) { return range.first + take(rest, size(range)); }

template <class T>
LF_DEVICE T* at(Array array, Index t, Index row) {
  return reinterpret_cast<T*>(array.data + t * array.step + row * array.row);
}

template <class T>
LF_DEVICE void fill(Array array, Index elements, T x, Part part, Team team) {
  const Index items = size(part.steps) * size(part.rows) * elements;
  for (Index item = team.rank; item < items; item += team.size) {
    Index rest = item;
    const Index i = take(rest, elements);
    const Index row = take(rest, part.rows);
    at<T>(array, take(rest, part.steps), row)[i] = x;
  }
}

template <class T>
LF_DEVICE void add_rows(Array total, Array terms, Index elements, Range rows, Team team) {
  for (Index i = team.rank; i < elements; i += team.size) {
    T sum = 0;
    for (Index row = rows.first; row < rows.last; ++row) {
      sum += at<T>(terms, 0, row)[i];
    }
    at<T>(total, 0, 0)[i] = sum;
  }
}

LF_DEVICE Array in_shared_memory(Index offset) {
  return {reinterpret_cast<char*>(lf_shared) + offset, 0, 0};
}

template <class T>
LF_DEVICE void copy_elements(Array to, Array from, Index elements, Team team) {
  for (Index i = team.rank; i < elements; i += team.size) {
    at<T>(to, 0, 0)[i] = at<T>(from, 0, 0)[i];
  }
}

LF_DEVICE Index offset_of(const Matrices& of, Index batch, Index row, Index column) {
  return of.offset + batch * of.batch + row * of.row + column * of.column;
}

template <class T>
LF_DEVICE void pack(const Product& p, Array b, Array c, Team team) {
  for (Index item = team.rank; item < p.batch * p.k * p.n; item += team.size) {
    Index rest = item;
    const Index j = take(rest, p.n);
    const Index l = take(rest, p.k);
    at<T>(c, 0, 0)[item] = at<T>(b, 0, 0)[offset_of(p.b, rest, l, j)];
  }
}

/// One thread for each element of c, which also takes the steps and rows that add into it.
template <class T>
LF_DEVICE void multiply(const Product& p, Array a, Array b, Array c, Part part, Team team) {
  const bool adds_rows = p.mode == ProductMode::Sum;
  const bool adds_steps = adds_rows || p.mode == ProductMode::Add;
  const Index items =
      (adds_steps ? 1 : size(part.steps)) * (adds_rows ? 1 : size(part.rows)) * p.batch * p.m * p.n;
  for (Index item = team.rank; item < items; item += team.size) {
    Index rest = item;
    const Index j = take(rest, p.n);
    const Index i = take(rest, p.m);
    const Index batch = take(rest, p.batch);
    const Range rows = adds_rows ? part.rows : only(take(rest, part.rows));
    const Range steps = adds_steps ? part.steps : only(take(rest, part.steps));
    T sum = 0;
    for (Index t = steps.first; t < steps.last; ++t) {
      for (Index row = rows.first; row < rows.last; ++row) {
        const T* left = at<T>(a, t, row) + offset_of(p.a, batch, i, 0);
        const T* right = at<T>(b, t, row) + offset_of(p.b, batch, 0, j);
        for (Index l = 0; l < p.k; ++l) {
          sum = lf::fma(left[l * p.a.column], right[l * p.b.row], sum);
        }
      }
    }
    T& result = at<T>(c, steps.first, rows.first)[offset_of(p.c, batch, i, j)];
    result = adds_steps ? result + sum : sum;
  }
}

template <class T>
LF_DEVICE void copy_one(char* to, const char* from) {
  *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(from);
}

}  // namespace lf

extern "C" __global__ void strided_copy(const lf::Copy __grid_constant__ copy) {
  const lf::Team team = lf::this_grid();
  for (lf::Index item = team.rank; item < copy.elements; item += team.size) {
    char* to = copy.to;
    const char* from = copy.from;
    lf::Index rest = item;
    for (int axis = 0; axis < copy.rank; ++axis) {
      const lf::Index i = lf::take(rest, copy.axes[axis].extent);
      to += i * copy.axes[axis].to;
      from += i * copy.axes[axis].from;
    }
    if (copy.element_bytes == 1) {
      lf::copy_one<char>(to, from);
    } else if (copy.element_bytes == 4) {
      lf::copy_one<int>(to, from);
    } else {
      lf::copy_one<lf::Index>(to, from);
    }
  }
}
