#pragma once

#include "runtime/program.h"

namespace loopfuse {

/// What the compiler did with a loop, in the user's terms.
struct Summary {
  int64_t rows;
  int64_t row_elements;  // of the widest value in a step
  std::vector<std::string> hoisted;
  std::vector<std::string> saved;
};

Summary summarize(const Program& program);

}  // namespace loopfuse
