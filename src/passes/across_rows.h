#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// The nodes whose value differs from row to row. `inputs` flags more inputs that do, beside those
/// with a row axis.
NodeSet nodes_by_row(const Loop& loop, const std::vector<bool>& inputs = {});

/// Ports that carry the tape: the last outputs of a forward loop, or the last inputs of a backward
/// one. Each flag says whether the value differs from row to row.
struct TapePorts {
  std::vector<bool> by_row;
  bool are_inputs = false;
};

/// Rewrites a loop over one row for a group of `lanes` rows. Each value that differs between rows
/// gets a last axis for them, so that a vector holds one element of many rows. Narrow rows, tiny
/// matrices and gathers by a shared index then fill every lane. A last group that is short repeats
/// its last row, which totals leave out. Run after autodiff and `simplify`.
Loop across_rows(const Loop& loop, int64_t lanes, const TapePorts& tape);

}  // namespace loopfuse
