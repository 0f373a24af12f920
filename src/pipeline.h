#pragma once

#include "autodiff/backward.h"

namespace loopfuse {

/// A loop after the passes that precede autodiff, and what any backward of it reads.
struct Prepared {
  Loop loop;
  int64_t rows = 1;
  PortSet wanted;
  std::vector<Id> tape;
  int64_t lanes = 1;         // rows that share each vector; see passes/across_rows.h
  bool has_vectors = false;  // as a CPU does
};

/// `wanted` says which inputs need a gradient. With `given_rows`, the loop already describes one
/// of that many rows. With `vector_bytes`, rows may share vectors of that size.
Prepared prepare(const Loop& lowered, const PortSet& wanted, int64_t given_rows = 0,
                 int64_t vector_bytes = 0);

/// Ready to schedule. Its outputs are the loop's, then the tape.
Loop forward_loop(const Prepared& prepared);

/// Ready to schedule.
Backward backward_loop(const Prepared& prepared, const Given& given);

/// A forward or backward loop, in the form that gives a GPU's threads the most to do at once.
Loop device_loop(const Loop& loop);

/// With LOOPFUSE_DUMP=1, prints what a stage has made to standard error.
void dump(std::string_view stage, const std::function<std::string()>& listing);

/// Gives the result of a pass back, after `dump`. A test build verifies it too.
Loop after(std::string_view pass, Loop loop);

}  // namespace loopfuse
