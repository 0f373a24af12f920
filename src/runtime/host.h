#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>

namespace loopfuse {

/// What a front end lends to a run.
struct Host {
  /// The signature of PyTorch's `torch_parallel_for`. Borrowing its threads avoids a second pool
  /// that would fight it for cores.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                  void (*body)(int64_t begin, int64_t end, void* context),
                                  void* context);

  ParallelFor parallel_for = nullptr;
  int64_t threads = 1;
  /// Asked now and then, on the calling thread only. True stops the run with Interrupted.
  std::function<bool()> interrupted = {};

  /// Calls `body(i)`, which must not throw, for each i below `count`. Calls may share a thread, so
  /// they must not wait for each other.
  template <class Body>
  void for_each(int64_t count, Body body) const {
    const auto run = [](int64_t begin, int64_t end, void* context) {
      for (int64_t i = begin; i < end; ++i) {
        (*static_cast<Body*>(context))(i);
      }
    };
    if (count == 1 || parallel_for == nullptr) {
      run(0, count, &body);
    } else {
      parallel_for(0, count, 1, run, &body);
    }
  }
};

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

}  // namespace loopfuse
