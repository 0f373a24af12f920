#include "libtorch/rebuilds.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "api/fingerprint.h"
#include "ir/text.h"

namespace loopfuse::detail {
namespace {

constexpr int kManyBuilds = 5;

/// Equal for steps with the same operations and weights. Other steps may share a scan, as layers
/// do, and each needs its kernels once.
std::set<std::string> kind_of(const Recording& recording) {
  std::set<std::string> kind;
  for (const RecordedTensor& tensor : recording.tensors) {
    kind.insert(tensor.is_weight ? join(tensor.shape) : "");
  }
  for (const Call& call : recording.calls) {
    kind.insert(call.op);
  }
  return kind;
}

/// Empty if the two differ in no input's shape and in no call.
std::string what_changes(const Recording& before, const Trace& trace) {
  const Recording& now = trace.recording;
  for (size_t i = 0; i < std::min(before.inputs.size(), now.inputs.size()); ++i) {
    const RecordedTensor& old = before.tensors[before.inputs[i].tensor];
    const RecordedTensor& tensor = now.tensors[now.inputs[i].tensor];
    if (old.shape != tensor.shape) {
      return text("the shape of {} changes, lately from [{}] to [{}]",
                  tensor.name.empty() ? "a captured tensor" : tensor.name, join(old.shape),
                  join(tensor.shape));
    }
  }
  const auto print = [](const Call& call) { return fingerprint(call); };
  const auto [old, call] = std::ranges::mismatch(before.calls, now.calls, {}, print, print);
  if (old == before.calls.end() && call == now.calls.end()) {
    return "";
  }
  if (old == before.calls.end() || call == now.calls.end() || old->op != call->op) {
    return "the operations of the step change";
  }
  const auto print_value = [](const auto& named) { return fingerprint(named.second); };
  const auto argument =
      std::ranges::mismatch(old->arguments, call->arguments, {}, print_value, print_value).in2;
  return text("the argument `{}` of {} changes",
              argument != call->arguments.end() ? argument->first : "", trace.describe(*call));
}

}  // namespace

void note_build(const std::string& place, const std::shared_ptr<const Trace>& trace) {
  struct Builds {
    std::shared_ptr<const Trace> latest;
    int changes = 0;
    bool has_warned = false;
  };
  static std::mutex mutex;
  static std::map<std::string, Builds> by_place;
  std::unique_lock lock(mutex);
  Builds& builds = by_place[place];
  const std::shared_ptr<const Trace> earlier = std::exchange(builds.latest, trace);
  if (!earlier || kind_of(earlier->recording) != kind_of(trace->recording)) {
    builds.changes = 0;
    return;
  }
  const std::string cause = what_changes(earlier->recording, *trace);
  if (!cause.empty() && ++builds.changes >= kManyBuilds - 1 && !builds.has_warned) {
    builds.has_warned = true;
    lock.unlock();
    TORCH_WARN(place, ": loopfuse::scan needs new kernels again and again: ", cause,
               ". Keep that fixed, or draw it from a few values.");
  }
}

}  // namespace loopfuse::detail
