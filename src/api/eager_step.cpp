#include "api/eager_step.h"

#include <algorithm>

#include "lower/arguments.h"

namespace loopfuse {
namespace {

/// An edit by index writes only as many elements as it is given.
int64_t elements_written(const Recording& recording, const Call& call) {
  const auto elements = [&](int tensor) { return element_count(recording.tensors[tensor].shape); };
  int64_t written = 0;
  for (const int result : call.results) {
    written += recording.tensors[result].root == result ? elements(result) : 0;
  }
  if (call.target < 0) {
    return written;
  }
  if (!call.op.starts_with("aten::index_") && !call.op.starts_with("aten::scatter")) {
    return elements(call.target);
  }
  for (const int operand : operands_of(call)) {
    written += operand == call.target ? 0 : elements(operand);
  }
  return written;
}

}  // namespace

EagerStep eager_step(const Recording& recording, const std::vector<int>& calls) {
  constexpr int64_t kCallsPerStore = 8;  // that stand for a list's `append` and indexing
  EagerStep step{.calls = count_of(calls)};
  for (const int position : calls) {
    if (const Call& call = recording.calls[position]; call.op == "loopfuse::store") {
      step.calls = std::max(step.calls - kCallsPerStore, count_of(calls) / int64_t{3});
    } else {
      step.elements += elements_written(recording, call);
    }
  }
  return step;
}

}  // namespace loopfuse
