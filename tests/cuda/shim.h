#pragma once

// Lets a C++ compiler build generated CUDA source, unchanged, against the emulator in threads.cpp.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __grid_constant__ &  // so that every kernel takes one pointer
#define lf_shared (*emulated_shared_memory)
#define __nanosleep emulated_sleep  // the C library has a function of that name
// NOLINTEND(bugprone-macro-parentheses)

#include <math.h>

#include "thread_state.h"

inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// One fiber runs at a time, so memory is always in order.
inline void __threadfence() {}
inline void atomicAdd(unsigned long long* to, unsigned long long term) { *to += term; }

template <class T>
T __shfl_xor_sync(unsigned members, T value, int distance) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = emulated_shuffle(members, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
