#pragma once

// Lets a C++ compiler build generated CUDA source, unchanged, against the emulator in threads.cpp.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__ &  // so that every kernel takes one pointer
#define lf_shared (*emulated_shared_memory)
// NOLINTEND(bugprone-macro-parentheses)

#include <math.h>

#include "thread_state.h"

inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

template <class T>
T __ldg(const T* from) {
  return *from;
}

// What src/kernels/device_crew.h writes in PTX.
#define LF_EMULATED
namespace lf {

template <class T>
void start_copy(T* to_shared, const T* from) {
  emulated_start_copy(to_shared, from, sizeof(T));
}

inline void end_batch() { emulated_end_batch(); }

template <int Latest>
void await_batches() {
  emulated_await_batches(Latest);
}

// One fiber runs at a time, so memory is always in order.
inline void arrive(unsigned* count) { ++*count; }

inline unsigned count_arrivals(const unsigned* count) {
  emulated_sleep();
  return *count;
}

}  // namespace lf

template <class T>
T __shfl_xor_sync(unsigned members, T value, int distance) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = emulated_shuffle(members, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
