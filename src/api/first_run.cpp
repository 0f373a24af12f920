#include "api/first_run.h"

#include <algorithm>
#include <sstream>

#include "ir/error.h"
#include "ir/loop.h"

namespace loopfuse {
namespace {

// Two replays of a graph, and then a step of plain launches.
constexpr int64_t kCheckedSteps = 5;
constexpr int64_t kCheckedGraphSteps = 2;
constexpr double kSingleTolerance = 1e-2;  // either side may use TF32, which keeps three digits
constexpr double kDoubleTolerance = 1e-6;  // far below that, so that float32 by mistake shows
constexpr double kNoiseFloor = 1e-3;       // of the largest result: less may be all cancellation

double tolerance_for(const Loop& loop) {
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (loop.graph[id].dtype == DType::Float32) {
      return kSingleTolerance;
    }
  }
  return kDoubleTolerance;
}

}  // namespace

void check_first_run(const Loop& loop, std::string_view what, int64_t steps, const Trial& trial) {
  const std::vector<Comparison> results = trial(std::min(steps, kCheckedSteps), kCheckedGraphSteps);
  double floor = 0;
  for (const Comparison& result : results) {
    floor = std::max(floor, result.is_float ? kNoiseFloor * result.expected_norm : 0);
  }
  for (const Comparison& result : results) {
    const double allowed = tolerance_for(loop) * (result.expected_norm + floor);
    if (!result.is_finite_alike || result.error_norm > allowed) {
      std::ostringstream message;
      message.precision(3);
      message << "the GPU kernel's " << what << " differ from PyTorch's in the first steps (by "
              << result.error_norm << ", against a norm of " << result.expected_norm
              << "). Please report it.";
      throw BuildError(message.str());
    }
  }
}

}  // namespace loopfuse
