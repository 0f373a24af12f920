#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels/abi.h"

// What a front end lends to a run.
namespace loopfuse {

/// A tensor. Strides are in elements. Null data stands for no tensor.
struct Buffer {
  void* data = nullptr;
  std::vector<int64_t> strides = {};
  bool is_complex = false;  // kernels see it as real, with an axis for the two parts in front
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

  /// Calls `body(i)` for each i below `calls`. Calls may share a thread, so they must not wait for
  /// each other. Only a single call may throw.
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
  int64_t chunk_bytes = 256 << 20;  // roughly how much memory the steps of one chunk may take
};

/// A host call of a kernel. Numbers are positions in the recording that the kernel was made from.
struct HostRequest {
  int call;
  std::vector<int> arguments;  // the tensors that the call takes, but for empty ones
  std::vector<bool> varies;    // for each of those: whether it is filled anew at every step
  bool is_backward;
  std::vector<int> gradients;  // the results whose gradients a backward is given
  std::vector<int> results;    // those that are wanted; in a backward, the arguments
};

/// How a front end runs one host call. It is used on the thread that started the run, outside any
/// parallel region. On a GPU, it must queue its work on the run's stream.
class HostRunner {
 public:
  virtual ~HostRunner() = default;

  // Each of these two is asked for once, and serves all steps.
  /// The memory for the arguments, then the gradients, which the core fills.
  virtual Buffers operands() = 0;
  /// The memory that `run` fills.
  virtual Buffers results() = 0;
  virtual void run(int64_t step) = 0;
};

struct Resources {
  Threads threads = {};
  GpuQueue queue = {};
  std::function<std::unique_ptr<HostRunner>(const HostRequest&)> open_host_call = {};
};

/// A kernel met a value that PyTorch would have raised an error for.
class KernelFault : public std::runtime_error {
 public:
  explicit KernelFault(lf::Fault fault) : std::runtime_error(describe(fault)), fault_(fault) {}
  [[nodiscard]] lf::Fault fault() const { return fault_; }

 private:
  static const char* describe(lf::Fault fault) {
    if (fault == lf::Fault::SingularMatrix) {
      return "a matrix in a fused loop is singular or indefinite, or within rounding of that";
    }
    return fault == lf::Fault::IndexOutOfRange ? "index out of range in a fused loop"
                                               : "ZeroDivisionError in a fused loop";
  }

  lf::Fault fault_;
};

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

}  // namespace loopfuse
