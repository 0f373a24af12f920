#include "passes/stage_reductions.h"

#include <algorithm>

namespace loopfuse {
namespace {

constexpr int64_t kMostTerms = 1024;  // 32 for each thread of a warp
constexpr int64_t kFewestTerms = 32;  // of a stage that is worth its task
constexpr int64_t kRun = 256;         // the terms that a long axis is cut into runs of

Value in_stages(Op op, Value x, Ints axes) {
  const auto reduce = op == Op::Sum ? sum : max;
  int64_t terms = 1;
  for (const int64_t axis : axes) {
    terms *= x.size(axis);
  }
  if (terms <= kMostTerms) {
    return reduce(x, axes);
  }
  const int longest = std::ranges::max(axes, {}, [&](int64_t axis) { return x.size(axis); });
  const int64_t length = x.size(longest);
  const bool can_be_cut = length >= kRun && !is_sized(x.graph().extents(), length);
  if (terms == length && !can_be_cut) {
    return reduce(x, axes);
  }
  if (terms / length >= kFewestTerms || !can_be_cut) {
    std::erase(axes, longest);
    return in_stages(op, in_stages(op, x, axes), {longest});
  }

  const int64_t runs = length / kRun;
  Shape cut = x.shape();
  cut[longest] = kRun;
  cut.insert(cut.begin() + longest, runs);
  Shape partial = x.shape();
  partial[longest] = runs;
  const Value whole_runs = reshape(slice(x, longest, 0, runs * kRun), cut);
  const Value result = in_stages(op, reshape(reduce(whole_runs, {longest + 1}), partial), axes);
  if (length % kRun == 0) {
    return result;
  }
  const Value rest = in_stages(op, slice(x, longest, runs * kRun, length % kRun), axes);
  return op == Op::Sum ? result + rest : maximum(result, rest);
}

}  // namespace

Loop stage_reductions(const Loop& loop) {
  return rewrite(loop, [](Graph& graph, Node& node, Id) {
    if (node.op != Op::Sum && node.op != Op::Max) {
      return Value();
    }
    const Value x(graph, node.operands[0]);
    Ints axes;
    for (int axis = 0; axis < node.rank(); ++axis) {
      if (node.shape[axis] != x.size(axis)) {
        axes.push_back(axis);
      }
    }
    return in_stages(node.op, x, axes);
  });
}

}  // namespace loopfuse
