#pragma once

#include "kernels/device_abi.h"

// The vocabulary of lanes.h and math.h for a GPU, where each lane is a thread and holds a scalar.
#define LF_DEVICE __device__ __forceinline__
#define LF_ROUTINE LF_DEVICE

namespace lf {

LF_DEVICE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
LF_DEVICE double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
[[maybe_unused]] constexpr Index kLargestIndex = 0x7fffffffffffffffLL;

#define LF_FROM_LIBRARY(name, function)     \
  template <class... T>                     \
  LF_DEVICE float name(float x, T... y) {   \
    return ::function##f(x, y...);          \
  }                                         \
  template <class... T>                     \
  LF_DEVICE double name(double x, T... y) { \
    return ::function(x, y...);             \
  }
LF_FROM_LIBRARY(abs, fabs)
LF_FROM_LIBRARY(atan2, atan2)
LF_FROM_LIBRARY(cos, cos)
LF_FROM_LIBRARY(erf, erf)
LF_FROM_LIBRARY(erfc, erfc)
LF_FROM_LIBRARY(exp, exp)
LF_FROM_LIBRARY(expm1, expm1)
LF_FROM_LIBRARY(floor, floor)
LF_FROM_LIBRARY(fma, fma)
LF_FROM_LIBRARY(fmod, fmod)
LF_FROM_LIBRARY(log, log)
LF_FROM_LIBRARY(log10, log10)
LF_FROM_LIBRARY(log2, log2)
LF_FROM_LIBRARY(log1p, log1p)
LF_FROM_LIBRARY(pow, pow)
LF_FROM_LIBRARY(round, rint)
LF_FROM_LIBRARY(sin, sin)
LF_FROM_LIBRARY(sqrt, sqrt)
LF_FROM_LIBRARY(tanh, tanh)
#undef LF_FROM_LIBRARY

template <class T>
LF_DEVICE T divide(T a, T b) {
  return a / b;
}

/// Arithmetic on it wraps around, as PyTorch's does.
LF_DEVICE unsigned long long wrapping(Index x) { return x; }

/// The lowest integer over -1 is undefined.
LF_DEVICE Index divide(Index a, Index b) {
  return b == -1 ? static_cast<Index>(-wrapping(a)) : a / b;
}
LF_DEVICE Index fmod(Index a, Index b) { return b == -1 ? 0 : a % b; }
LF_DEVICE Index abs(Index x) { return x < 0 ? static_cast<Index>(-wrapping(x)) : x; }
LF_DEVICE bool invert(bool mask) { return !mask; }

template <class T>
LF_DEVICE T power_of_two(T x) {
  const T size = lf::abs(x);
  const bool is_normal = size >= (sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022);
  return is_normal ? static_cast<T>(::exp2(::logb(static_cast<double>(size)))) : 0;
}

template <class T>
LF_DEVICE T sigmoid(T x) {
  return 1 / (1 + lf::exp(-x));
}

// These take two types, because a boolean may arrive as a byte, a bool or an int.
template <class A, class B>
LF_DEVICE auto select(bool mask, A yes, B no) {
  return mask ? yes : no;
}

template <class A, class B>
LF_DEVICE auto maximum(A a, B b) {
  return select(a != a || a > b, a, b);
}

template <class A, class B>
LF_DEVICE auto minimum(A a, B b) {
  return select(a != a || a < b, a, b);
}

struct Assign {
  template <class T>
  static LF_DEVICE void into(T& element, T value) {
    element = value;
  }
};

struct Add {
  template <class T>
  static LF_DEVICE void into(T& element, T value) {
    element += value;
  }
};

struct Max {
  template <class T>
  static LF_DEVICE void into(T& element, T value) {
    element = maximum(element, value);
  }
};

struct Multiply {
  template <class T>
  static LF_DEVICE void into(T& element, T value) {
    element *= value;
  }
};

template <class T>
LF_DEVICE T read(T* from) {
  return *from;
}

/// A pointer to const is to memory that the whole kernel leaves alone, so the compiler may start
/// the read ahead of earlier stores.
template <class T>
LF_DEVICE T read(const T* from) {
  return __ldg(from);
}

/// `Count` neighbouring threads of a warp, which share the terms of an item. An address is
/// already that of the thread's own element, so strides and counts of lanes go unused.
template <int Count>
struct Lanes {
  static constexpr int count = Count;

  static LF_DEVICE int lane() { return threadIdx.x % Count; }
  static LF_DEVICE bool mask(bool comparison) { return comparison; }
  static LF_DEVICE Index iota(Index position) { return position; }

  template <class T>
  static LF_DEVICE T splat(T x) {
    return x;
  }

  template <class T, class From>
  static LF_DEVICE T cast(From x) {
    return static_cast<T>(x);
  }

  template <class T>
  static LF_DEVICE auto load(T* from, Index /*stride*/, Index /*n*/) {
    return read(from);
  }

  template <class T>
  static LF_DEVICE auto gather(T* from, Index /*stride*/, Index /*n*/, Index offset) {
    return read(from + offset);
  }

  template <class Combine, class T, class Value>
  static LF_DEVICE void store(T* to, Index /*stride*/, Index /*n*/, Value value) {
    Combine::into(*to, static_cast<T>(value));
  }

  template <class Combine, class T, class Value>
  static LF_DEVICE void scatter(T* to, Index /*stride*/, Index /*n*/, Index offset, Value value) {
    Combine::into(to[offset], static_cast<T>(value));
  }

  template <class Combine, class T>
  static LF_DEVICE T accumulate(T running, Index /*n*/, T value) {
    Combine::into(running, value);
    return running;
  }

  /// Combines the running values of all lanes into one element.
  template <class Combine, class Into, class T>
  static LF_DEVICE void reduce(T* to, T running) {
    const unsigned members = (0xffffffffU >> (32 - Count)) << (threadIdx.x % 32 - lane());
#pragma unroll
    for (int distance = Count / 2; distance > 0; distance /= 2) {
      Combine::into(running, __shfl_xor_sync(members, running, distance));
    }
    if (lane() == 0) {
      Into::into(*to, running);
    }
  }

  /// Reports an index outside `extent`, and replaces it with a harmless one.
  static LF_DEVICE Index check_index(Index index, Index extent, Index /*n*/, const Launch& launch) {
    if (index < 0 || index >= extent) {
      *launch.fault = Fault::IndexOutOfRange;
      return 0;
    }
    return index;
  }

  static LF_DEVICE Index check_divisor(Index divisor, Index /*n*/, const Launch& launch) {
    if (divisor == 0) {
      *launch.fault = Fault::DivisionByZero;
      return 1;
    }
    return divisor;
  }
};

}  // namespace lf
