#pragma once

#include <set>

#include "ir/loop.h"
#include "lower/recording.h"

namespace loopfuse {

/// Of a number such as `size - 1`. It is less than any witness.
inline constexpr int64_t kLargestShift = 50;

/// As `lower`, for a recording that may have extents. The loop then holds for any of their values.
///
/// The rules know nothing of extents. So the step is lowered a second time with larger witnesses,
/// and every difference between the two loops must be one that the sizes explain.
Loop lower_sized(const Recording& recording, const std::set<int>& hosted = {});

/// The same step, with other sizes in its shapes and integer arguments.
Recording resized(Recording recording, const Resizer& resize);

}  // namespace loopfuse
