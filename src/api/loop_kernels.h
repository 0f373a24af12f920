#pragma once

#include "api/executable.h"
#include "ir/loop.h"

namespace loopfuse {

/// A loop and its variants. Executables share it if they differ only in the numbers they give it.
struct LoopKernels {
  explicit LoopKernels(Loop loop) : loop(std::move(loop)) {}

  const Loop loop;
  FailureMemo failure;
  std::mutex mutex;
  std::map<VariantKey, Variant> variants;
};

}  // namespace loopfuse
