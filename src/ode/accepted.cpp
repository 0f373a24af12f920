#include "ode/accepted.h"

#include <algorithm>

namespace loopfuse::ode {

std::vector<Span> accepted_steps(std::span<const Attempts> launches) {
  const double start = launches.front().spans->start;
  std::vector<std::vector<Span>> by_lane(launches.front().lanes.size(), {Span{start, start}});
  size_t longest = 1;
  for (const Attempts& attempts : launches) {
    for (int column = 0; column < count_of(attempts.lanes); ++column) {
      std::vector<Span>& lane = by_lane.at(attempts.lanes[column]);
      for (int64_t step = 0; step < attempts.steps; ++step) {
        const Span& span = attempts.spans[step * attempts.width + column];
        if (span.side != 0) {
          lane.push_back(span);
        }
      }
      longest = std::max(longest, lane.size());
    }
  }

  std::vector<Span> table;
  for (size_t step = 0; step < longest; ++step) {
    for (const std::vector<Span>& lane : by_lane) {
      table.push_back(step < lane.size() ? lane[step] : Span{lane.back().end, lane.back().end});
    }
  }
  return table;
}

}  // namespace loopfuse::ode
