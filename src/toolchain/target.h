#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "products/product.h"

namespace loopfuse {

/// An instruction set that kernels are built for.
struct Target {
  std::string name;
  int vector_bytes;
  std::vector<std::string> flags;
  lf::ProductKernel* products;
};

/// The best that this processor runs. Like PyTorch, it obeys ATEN_CPU_CAPABILITY as a limit.
const Target& host_target();

/// The data caches of one core.
struct Caches {
  int64_t level1_bytes;
  int64_t level2_bytes;
};

const Caches& host_caches();

/// While it lives, this thread treats denormal numbers as zero, or does not. They are a hundred
/// times slower on some processors.
class FlushDenormals {
 public:
  explicit FlushDenormals(bool flushes = true);
  /// Whether this thread flushes them, as it does after `torch.set_flush_denormal(True)`.
  static bool is_on();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned long long saved_;
};

}  // namespace loopfuse
