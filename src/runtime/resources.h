#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

// What a front end lends to a run.
namespace loopfuse {

/// A tensor. Strides are in elements. Null data stands for no tensor.
struct Buffer {
  void* data = nullptr;
  std::vector<int64_t> strides = {};
};

using Buffers = std::vector<Buffer>;

struct Threads {
  /// The signature of PyTorch's `torch_parallel_for`. Borrowing its threads avoids a second pool
  /// that would fight it for cores.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                  void (*body)(int64_t begin, int64_t end, void* context),
                                  void* context);

  ParallelFor parallel_for = nullptr;
  int64_t count = 1;
  /// Asked now and then, on the calling thread only. True stops the run with Interrupted.
  std::function<bool()> interrupted = {};

  /// Calls `body(i)`, which must not throw, for each i below `calls`. Calls may share a thread, so
  /// they must not wait for each other.
  template <class Body>
  void for_each(int64_t calls, Body body) const {
    const auto run = [](int64_t begin, int64_t end, void* context) {
      for (int64_t i = begin; i < end; ++i) {
        (*static_cast<Body*>(context))(i);
      }
    };
    if (calls == 1 || parallel_for == nullptr) {
      run(0, calls, &body);
    } else {
      parallel_for(0, calls, 1, run, &body);
    }
  }
};

/// A place in a GPU's queue of work.
struct GpuQueue {
  void* stream = nullptr;
  /// A cuBLAS handle that is set to `stream`. Its math mode decides whether products use TF32.
  void* cublas = nullptr;
  /// Device memory, which must stay valid for the work that the run puts on `stream`.
  std::function<char*(int64_t bytes)> allocate = {};
  // Both are estimates, not measurements.
  int64_t chunk_bytes = 64 << 20;  // roughly how much memory the steps of one chunk may take
  int64_t graph_steps = 32;        // in each replay of a CUDA graph
};

struct Resources {
  Threads threads = {};
  GpuQueue queue = {};
};

/// A kernel met a value that PyTorch would have raised an error for.
class KernelFault : public std::runtime_error {
 public:
  explicit KernelFault(bool is_index)
      : std::runtime_error(is_index ? "index out of range in a fused loop"
                                    : "ZeroDivisionError in a fused loop"),
        is_index_(is_index) {}
  [[nodiscard]] bool is_index() const { return is_index_; }

 private:
  bool is_index_;
};

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

}  // namespace loopfuse
