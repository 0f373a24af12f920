#pragma once

#include "kernels/device_lanes.h"

// How GPU threads divide a task, and the tasks that are not nests. Each element of a result has one
// thread that writes it, so no atomics are needed and every run gives the same bits.
namespace lf {

/// The threads that share a task. Each takes every `size`-th item, from `rank` on. `Count` is wide
/// enough for the items.
template <class Count>
struct Team {
  Count rank;
  Count size;
  int block = 0;  // among `blocks` that each take their own span of a task with one loop
  int blocks = 1;

  [[nodiscard]] LF_DEVICE Range span(Index extent) const {
    const Index each = (extent + blocks - 1) / blocks;
    return {minimum(block * each, extent), minimum((block + 1) * each, extent)};
  }
};

LF_DEVICE Team<Index> this_grid() {
  const Index threads = blockDim.x;
  return {blockIdx.x * threads + threadIdx.x, gridDim.x * threads};
}

LF_DEVICE Index size(Range range) { return range.last - range.first; }
LF_DEVICE Range only(Index position) { return {position, position + 1}; }

/// Splits the innermost coordinate off the number of an item.
template <class Count>
LF_DEVICE Index take(Count& rest, Index extent) {
  const Count coordinate = rest % static_cast<Count>(extent);
  rest /= static_cast<Count>(extent);
  return coordinate;
}

template <class Count>
LF_DEVICE Index take(Count& rest, Range range) {
  return range.first + take(rest, size(range));
}

/// The outermost coordinate, which needs no division.
template <class Count>
LF_DEVICE Index take_last(Count rest, Range range) {
  return size(range) == 1 ? range.first : range.first + rest;
}

template <class T>
LF_DEVICE T* at(Array array, Index t, Index row) {
  return reinterpret_cast<T*>(array.data + t * array.step + row * array.row);
}

/// Starts to bring an element into the cache.
LF_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
#endif
}

// These take an Array or an OnChip for each of their arrays.

template <class T, class Target, class Count>
LF_DEVICE void fill(Target target, Index elements, T x, Part part, Team<Count> team) {
  const Index items = size(part.steps) * size(part.rows) * elements;
  for (Count item = team.rank; item < items; item += team.size) {
    Count rest = item;
    const Index i = take(rest, elements);
    const Index row = take(rest, part.rows);
    at<T>(target, take_last(rest, part.steps), row)[i] = x;
  }
}

template <class T, class V>
LF_DEVICE void add_rows(Array total, Array terms, Index elements, Range rows, Team<Index> team) {
  for (Index i = team.rank / V::count; i < elements; i += team.size / V::count) {
    T sum = 0;
#pragma unroll 8
    for (Index row = rows.first + V::lane(); row < rows.last; row += V::count) {
      sum += at<T>(terms, 0, row)[i];
    }
    V::template reduce<Add, Add>(at<T>(total, 0, 0) + i, sum);
  }
}

LF_DEVICE Index offset_of(const Matrices& of, Index batch, Index row, Index column) {
  return of.offset + batch * of.batch + row * of.row + column * of.column;
}

template <class T>
LF_DEVICE void pack(const Product& p, Array b, Array c, Team<Index> team) {
  const bool runs_down = p.c.row == 1;
  for (Index item = team.rank; item < p.batch * p.k * p.n; item += team.size) {
    Index rest = item;
    const Index inner = take(rest, runs_down ? p.k : p.n);
    const Index outer = take(rest, runs_down ? p.n : p.k);
    at<T>(c, 0, 0)[item] =
        at<T>(b, 0, 0)[offset_of(p.b, rest, runs_down ? inner : outer, runs_down ? outer : inner)];
  }
}

/// The lanes `V` share an element of c, and with it the steps and rows that add into it.
template <class T, class V, class A, class B, class C, class Count>
LF_DEVICE void multiply(const Product& p, A a, B b, C c, Part part, Team<Count> team) {
  const bool adds_rows = p.mode == ProductMode::Sum;
  const bool adds_steps = adds_rows || p.mode == ProductMode::Add;
  const Index items =
      (adds_steps ? 1 : size(part.steps)) * (adds_rows ? 1 : size(part.rows)) * p.batch * p.m * p.n;
  for (Count item = team.rank / V::count; item < items; item += team.size / V::count) {
    Count rest = item;
    const Index j = take(rest, p.n);
    const Index i = take(rest, p.m);
    const Index batch = take(rest, p.batch);
    const Range rows = adds_rows ? part.rows : only(take(rest, part.rows));
    const Range steps = adds_steps ? part.steps : only(take_last(rest, part.steps));
    const Index terms = size(steps) * size(rows) * p.k;
    T sum = 0;
#pragma unroll 8
    for (Count term = V::lane(); term < terms; term += V::count) {
      rest = term;
      const Index l = adds_steps ? take(rest, p.k) : term;
      const Index row = adds_rows ? take(rest, rows) : rows.first;
      const Index t = take_last(rest, steps);
      sum = lf::fma(at<T>(a, t, row)[offset_of(p.a, batch, i, l)],
                    at<T>(b, t, row)[offset_of(p.b, batch, l, j)], sum);
    }
    T* const result = at<T>(c, steps.first, rows.first) + offset_of(p.c, batch, i, j);
    if (adds_steps) {
      V::template reduce<Add, Add>(result, sum);
    } else {
      V::template reduce<Add, Assign>(result, sum);
    }
  }
}

template <class T>
LF_DEVICE void copy_one(char* to, const char* from) {
  *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(from);
}

}  // namespace lf

extern "C" __global__ void strided_copy(const lf::Copy __grid_constant__ copy) {
  const auto team = lf::this_grid();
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

extern "C" __global__ void upload_sizes(const lf::Upload __grid_constant__ upload) {
  const auto team = lf::this_grid();
  for (lf::Index item = team.rank; item < upload.steps * upload.rows; item += team.size) {
    const lf::Index t = item / upload.rows;
    *lf::at<lf::Index>(upload.to, t, item % upload.rows) = upload.values[t];
  }
}
