#pragma once

#include "runtime/program.h"

namespace loopfuse {

/// What the compiler did with a loop, in the user's terms.
struct Summary {
  int64_t rows;
  std::vector<std::string> hoisted;
  std::vector<std::string> saved;
};

Summary summarize(const Program& program);

/// The source of the forward kernel, or of the fullest backward one. `as_cuda` needs no GPU.
std::string source_of(const Program& program, bool is_backward, bool as_cuda);

}  // namespace loopfuse
