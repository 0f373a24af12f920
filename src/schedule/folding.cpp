#include "schedule/folding.h"

#include <algorithm>

#include "schedule/phases.h"

namespace loopfuse {
namespace {

struct Run {
  int64_t count;
  int64_t stride;
};

/// The nested runs that make up one axis of a reshaped value, innermost first.
using Runs = std::vector<Run>;

/// Nothing if an axis of `from` is divided between two of `to`.
std::optional<std::vector<Runs>> group_axes(const Shape& from, const Ints& strides,
                                            const Shape& to) {
  std::vector<Runs> groups(to.size());
  int axis = count_of(from);
  for (int group = count_of(to) - 1; group >= 0; --group) {
    Runs& runs = groups[group];
    int64_t covered = 1;
    while (covered < to[group]) {
      --axis;
      covered *= from[axis];
      if (!runs.empty() && strides[axis] == runs.back().stride * runs.back().count) {
        runs.back().count *= from[axis];
      } else if (from[axis] != 1) {
        runs.push_back({from[axis], strides[axis]});
      }
    }
    if (covered != to[group]) {
      return std::nullopt;
    }
  }
  return groups;
}

/// The outermost level always becomes the groups.
lf::Folds folds_of(const Runs& runs) {
  if (runs.size() < 2) {
    return {};
  }
  const Run middle = runs.size() == 3 ? runs[1] : Run{1, 0};
  return {runs[0].count, middle.stride, middle.count, runs.back().stride};
}

int64_t innermost_stride(const Runs& runs) { return runs.empty() ? 0 : runs[0].stride; }

int64_t reach(std::span<const Run> runs) {
  int64_t total = 0;
  for (const Run& run : runs) {
    total += (run.count - 1) * std::abs(run.stride);
  }
  return total;
}

/// A product adds to several columns at once, and its threads to several groups of rows, each in
/// any matrix of the batch. None of those may be the same memory.
bool can_add_at_once(const Runs& batch, const Runs& rows, const Runs& columns) {
  const bool lanes_are_apart = innermost_stride(columns) != 0;
  const bool groups_are_apart =
      rows.size() > 1 &&
      reach(std::span(rows).first(rows.size() - 1)) + reach(columns) < rows.back().stride;
  const bool matrices_are_apart = batch.empty() || reach(rows) + reach(columns) < batch[0].stride;
  return lanes_are_apart && groups_are_apart && matrices_are_apart;
}

/// `access`, which is over `from`, as matrices of shape `to`.
std::optional<lf::Matrices> fold(const Access& access, const Shape& from, Shape to,
                                 bool is_result) {
  constexpr size_t kMostLevels = 3;  // all that lf::Folds describes
  to.insert(to.begin(), 3 - to.size(), 1);
  const auto groups = group_axes(from, access.strides, to);
  if (!groups || to.back() < kEnoughProductRows) {
    return std::nullopt;
  }
  const Runs& batch = groups->at(0);
  const Runs& rows = groups->at(1);
  const Runs& columns = groups->at(2);
  if (batch.size() > 1 || rows.size() > kMostLevels || columns.size() > kMostLevels ||
      (is_result && !can_add_at_once(batch, rows, columns))) {
    return std::nullopt;
  }
  return lf::Matrices{.array = access.slot,
                      .offset = access.offset,
                      .batch = innermost_stride(batch),
                      .row = innermost_stride(rows),
                      .column = innermost_stride(columns),
                      .row_folds = folds_of(rows),
                      .column_folds = folds_of(columns)};
}

bool takes_folds(const Graph& graph, Id id) {
  return id >= 0 && graph[id].op == Op::Matmul && !has_weight(graph, graph[id]);
}

}  // namespace

std::optional<lf::Matrices> fold_operand(const Graph& graph, const Users& users, Id reshape,
                                         const Access& source) {
  const Node& node = graph[reshape];
  if (!std::ranges::all_of(users[reshape], [&](Id user) { return takes_folds(graph, user); })) {
    return std::nullopt;
  }
  return fold(source, graph[node.operands[0]].shape, node.shape, /*is_result=*/false);
}

Spread trace_spread(const Graph& graph, const Users& users, Id unwindow) {
  Spread spread{.source = unwindow,
                .target = {.strides = contiguous_strides(graph[unwindow].shape)}};
  while (spread.source == unwindow || users[spread.source].size() == 1) {
    const Node& node = graph[spread.source];
    if (node.op != Op::Unwindow && node.op != Op::Sum && node.op != Op::Permute &&
        node.op != Op::Reshape) {
      break;
    }
    const Id operand = node.operands[0];
    if (node.op == Op::Reshape && users[operand].size() == 1 && takes_folds(graph, operand)) {
      spread.matrices = fold(spread.target, node.shape, graph[operand].shape, /*is_result=*/true);
    }
    if (spread.matrices) {
      spread.passed.insert(spread.passed.end(), {spread.source, operand});
      spread.source = operand;
      break;
    }
    const std::optional<Access> target = access_of_operand(graph, node, spread.target);
    if (!target) {
      break;
    }
    if (spread.source != unwindow) {
      spread.passed.push_back(spread.source);
    }
    spread.source = operand;
    spread.target = *target;
  }
  return spread;
}

}  // namespace loopfuse
