#include "cpu/team.h"

#include <algorithm>

#include "cpu/memory.h"
#include "schedule/schedule.h"
#include "toolchain/target.h"

namespace loopfuse::cpu {
namespace {

lf::Share share_for(lf::Member member) {
  struct Workspace {
    Scratch::Block scratch{
        {static_cast<char*>(std::aligned_alloc(kCacheLine, lf::kProductScratchBytes)), {}}};
    bool backwards = false;
  };
  thread_local Workspace workspace;
  workspace.backwards = !workspace.backwards;
  return {member, workspace.scratch.memory.get(), workspace.backwards};
}

/// Calls `task` for as many members of the team as the work, in multiply-adds, is worth waking.
template <class Task>
void divide(const lf::Frame& frame, int64_t work, Task task) {
  const auto* team = static_cast<const Threads*>(frame.team);
  const int64_t members = std::clamp<int64_t>(work / kOperationsPerMember, 1, team->count);
  if (members == 1) {
    task({0, 1});
    return;
  }
  const bool flushes = FlushDenormals::is_on();
  team->for_each(members, [&](int64_t member) {
    const FlushDenormals flush(flushes);
    task({member, members});
  });
}

}  // namespace

void multiply(const lf::Frame& frame, const lf::Product& product, lf::Steps steps) {
  constexpr int64_t kRowsPerLoad = 4;           // fewer rows take as long, waiting for the weights
  constexpr int64_t kSmallestShared = 1 << 13;  // weights; with fewer, moving data takes longer
  static lf::ProductKernel* const kernel = host_target().products;
  const int64_t rows =
      std::max<int64_t>(frame.rows * (steps.last - steps.first) * product.m, kRowsPerLoad);
  const int64_t size = product.batch * product.m * product.n * product.k;
  divide(frame, size < kSmallestShared ? 0 : rows * product.batch * product.n * product.k,
         [&](lf::Member member) { kernel(frame, product, steps, share_for(member)); });
}

void multiply_gradients(const lf::Frame& frame, const lf::Product& product, lf::Steps steps) {
  const FlushDenormals flush;
  multiply(frame, product, steps);
}

void share(const lf::Frame& frame, void (*nest)(const lf::Frame&, lf::Steps, lf::Member),
           lf::Steps steps, lf::Index work) {
  divide(frame, frame.rows * (steps.last - steps.first) * work,
         [&](lf::Member member) { nest(frame, steps, member); });
}

}  // namespace loopfuse::cpu
