#pragma once

#include "autodiff/activity.h"

namespace loopfuse {

struct RowSplit {
  Loop loop;
  int64_t rows = 1;
};

/// Finds an axis along which the step never mixes values, and rewrites the loop for one row of
/// it. Threads can then take rows through the whole sequence, and one kernel serves every batch
/// size. The axis is followed by data flow, never by equal size. Without such an axis the loop
/// is a single row.
RowSplit split_rows(const Loop& loop, const PortSet& wanted);

/// Whether each entry of a function's results, along that axis, depends on just the same entry of
/// these inputs.
bool keeps_apart(const Loop& function, const std::vector<int>& inputs, int axis);

/// One row of a loop whose `inputs` have rows along their first axis, whether or not that pays.
/// Throws Unsupported if the rows interact.
Loop split_first_axis(const Loop& loop, const std::vector<int>& inputs);

}  // namespace loopfuse
