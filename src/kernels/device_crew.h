#pragma once

#include "kernels/device_tasks.h"

extern __shared__ double lf_shared[];

// What a kernel needs whose blocks take rows through all the steps.
namespace lf {

// The emulator has its own.
#ifndef LF_EMULATED

/// The copy is complete once its batch has been awaited.
template <class T>
LF_DEVICE void start_copy(T* to_shared, const T* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) >= 4) {
    const auto to = static_cast<unsigned>(__cvta_generic_to_shared(to_shared));
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :
                 : "r"(to), "l"(from), "n"(sizeof(T))
                 : "memory");
    return;
  }
#endif
  *to_shared = *from;
}

LF_DEVICE void end_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

/// Waits for all of this thread's batches of copies but the `Latest`.
template <int Latest>
LF_DEVICE void await_batches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(Latest) : "memory");
#endif
}

/// Adds one, after publishing all that this block has written.
LF_DEVICE void arrive(unsigned* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(count) : "memory");
}

/// The block then sees what those who have arrived had written.
LF_DEVICE unsigned count_arrivals(const unsigned* count) {
  unsigned value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

#endif

template <class T>
LF_DEVICE T* in_shared_memory(int offset) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(lf_shared) + offset);
}

/// The blocks that take some rows through the steps together. With several, the launch must be
/// cooperative, so that all of them run at once.
template <int Blocks, int Threads>
class Crew {
 public:
  LF_DEVICE explicit Crew(const Launch& launch) : arrivals_(launch.arrivals + number()) {
    const Index crews = gridDim.x / Blocks;
    const Index count = size(launch.part.rows);
    rows = Blocks == 1 ? only(blockIdx.x)
                       : Range{count * number() / crews, count * (number() + 1) / crews};
  }

  static LF_DEVICE int number() { return blockIdx.x / Blocks; }
  static LF_DEVICE int block() { return blockIdx.x % Blocks; }
  static LF_DEVICE unsigned thread() {
    unsigned index = threadIdx.x;
    // Hides the value, or the compiler would keep every task's addresses in registers all along.
    asm volatile("" : "+r"(index));
    return index % Threads;  // tells it the range
  }

  /// Warps go round the blocks, so that even a small task reaches many processors.
  static LF_DEVICE Team<unsigned> team() {
    return {(thread() / 32 * Blocks + block()) * 32 + thread() % 32, Blocks * Threads};
  }

  static LF_DEVICE Team<unsigned> team_by_spans() { return {thread(), Threads, block(), Blocks}; }

  LF_DEVICE void wait() {
    expected_ += Blocks;
    __syncthreads();
    if (thread() == 0) {
      arrive(&arrivals_->count);
      // By their difference, since both may wrap around.
      while (static_cast<int>(count_arrivals(&arrivals_->count) - expected_) < 0) {
      }
    }
    __syncthreads();
  }

  Range rows;

 private:
  Arrivals* arrivals_;
  unsigned expected_ = 0;
};

/// Stands in for the Array `home`, with a ring of entries for the block's one row in shared memory.
template <class T, int Elements, int Entries, int Offset, int Threads>
struct OnChip {
  Array home;

  static LF_DEVICE T* entry(Index t) {
    return in_shared_memory<T>(Offset) + static_cast<unsigned>(t) % Entries * Elements;
  }

  LF_DEVICE void fetch(Index t) const {
    for_own_elements([&](int i) { start_copy(entry(t) + i, at<T>(home, t, blockIdx.x) + i); });
  }

  LF_DEVICE void flush(Index t) const {
    for_own_elements([&](int i) { at<T>(home, t, blockIdx.x)[i] = entry(t)[i]; });
  }

  /// The last warps come first, because small tasks leave them idle.
  template <class Move>
  static LF_DEVICE void for_own_elements(Move move) {
    const int rank = (threadIdx.x % Threads) ^ (Threads - 32);
#pragma unroll 4
    for (int first = 0; first < Elements; first += Threads) {
      if (first + rank < Elements) {
        move(first + rank);
      }
    }
  }
};

template <class T, int... Settings>
LF_DEVICE T* at(const OnChip<T, Settings...>& array, Index t, Index /*row*/) {
  return array.entry(t);
}

}  // namespace lf
