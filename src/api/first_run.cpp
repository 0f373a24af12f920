#include "api/first_run.h"

#include <algorithm>
#include <sstream>

#include "ir/error.h"
#include "ir/loop.h"

namespace loopfuse {
namespace {

constexpr int64_t kCheckedSteps = 5;       // one more than any ring of entries on chip has
constexpr int64_t kTimedSteps = 32;        // enough to outweigh the start of a kernel
constexpr double kSingleTolerance = 1e-2;  // some steps amplify rounding a great deal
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
  const std::vector<Comparison> results = trial.compare(std::min(steps, kCheckedSteps));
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

void time_first_run(int64_t steps, const Trial& trial) {
  steps = std::min(steps, kTimedSteps);
  // Others may hold up either side for a moment, so a loss counts only if it is repeated.
  constexpr int kRaces = 3;
  Seconds seconds{};
  for (int race = 0; race < kRaces; ++race) {
    seconds = trial.race(steps);
    if (seconds.kernel <= seconds.pytorch) {
      return;
    }
  }
  constexpr double kMilliseconds = 1e3;
  std::ostringstream message;
  message.precision(3);
  message << steps << " steps took " << seconds.kernel * kMilliseconds << " ms fused, and "
          << seconds.pytorch * kMilliseconds << " ms in PyTorch";
  trial.warn(message.str());
}

}  // namespace loopfuse
