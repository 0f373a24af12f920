#include "passes/gather_scatters.h"

#include "ir/error.h"

namespace loopfuse {
namespace {

constexpr int64_t kMostTurns = 64;  // so many take about as long as the tasks that replace them

/// Element `y` has a term from each tap that some window puts there.
Value gather_windows(Value windows, const Node& unwindow) {
  const int axis = unwindow.axis();
  const auto step = static_cast<double>(unwindow.attributes[1]);
  const auto dilation = static_cast<double>(unwindow.attributes[2]);
  Shape terms = windows.shape();
  terms[axis + 1] = unwindow.shape[axis];
  Shape plane(terms.size(), 1);
  plane[axis] = terms[axis];
  plane[axis + 1] = terms[axis + 1];

  Graph& graph = windows.graph();
  expect(!is_sized(graph.extents(), plane), "windows run along an axis of no fixed length");
  const Value start = positions(graph, plane, axis + 1) - positions(graph, plane, axis) * dilation;
  const Value window = start / step;
  const auto count = static_cast<double>(windows.size(axis + 1));
  const Value exists = (start >= 0) & equal(window * step, start) & (window < count);
  const Value fetched = gather(windows, broadcast(where(exists, window, 0), terms), axis + 1);
  return reshape(sum(where(exists, fetched, 0), {axis}), unwindow.shape);
}

/// Scatters the rows of a batch of matrices. `targets` has a line for each matrix, or one for all.
Value scatter_rows(Value rows, Value targets, int64_t extent, Combine combine) {
  Graph& graph = rows.graph();
  const int64_t count = rows.size(1);
  const auto spacing = static_cast<double>(count);
  Value keys = targets * spacing + positions(graph, targets.shape(), 2);
  for (int64_t sorted = 1; sorted < count; sorted *= 2) {
    keys = derive(Op::Merge, {keys}, keys.shape(), {sorted});
  }
  const Value firsts = positions(graph, {1, 1, extent + 1}, 2) * spacing;
  const Shape bounds{targets.size(0), 1, extent + 1};
  const Value starts = derive(Op::Search, {keys, broadcast(firsts, bounds)}, bounds);
  const Value order = elementwise(Op::Mod, {keys, spacing});
  const auto for_each_matrix = [&](Value line) {
    return broadcast(line, {rows.size(0), 1, line.size(2)});
  };
  return derive(Op::Segments, {rows, for_each_matrix(order), for_each_matrix(starts)},
                {rows.size(0), extent, rows.size(2)}, {static_cast<int64_t>(combine)});
}

Value sort_scatter(Value values, Value index, const Node& scatter) {
  const int axis = scatter.axis();
  const int64_t count = values.size(axis);
  const int64_t extent = scatter.shape[axis];
  const Value distinct = index.op() == Op::Broadcast ? index.operand(0) : index;
  if (distinct.size(axis) == count && distinct.elements() == count) {
    const int64_t batch = element_count(std::span(values.shape()).first(axis));
    const Value rows = reshape(values, {batch, count, values.elements() / batch / count});
    const Value targets = reshape(distinct, {1, 1, count});
    return reshape(scatter_rows(rows, targets, extent, combine_of(scatter)), scatter.shape);
  }
  const int last = values.rank() - 1;
  const int64_t batch = values.elements() / count;
  const Value lines = transpose(values, axis, last);
  const Value targets = reshape(transpose(index, axis, last), {batch, 1, count});
  const Value scattered =
      scatter_rows(reshape(lines, {batch, count, 1}), targets, extent, combine_of(scatter));
  Shape shape = lines.shape();
  shape.back() = extent;
  return transpose(reshape(scattered, shape), axis, last);
}

/// Whether its terms go straight into a history, or into a total that is larger than they are.
bool is_done_in_place(const Graph& graph, const Users& users, Id scatter) {
  const auto only_user = [&](Id id) {
    return users[id].size() == 1 && users[id][0] >= 0 ? graph[users[id][0]].op : Op::Input;
  };
  if (only_user(scatter) == Op::Total) {
    return graph[graph[scatter].operands[0]].elements() < graph[scatter].elements();
  }
  Id id = scatter;
  while (only_user(id) == Op::Reshape || only_user(id) == Op::Permute) {
    id = users[id][0];
  }
  return only_user(id) == Op::Update;
}

}  // namespace

Loop gather_scatters(const Loop& loop) {
  const Users users = users_of(loop, live_nodes(loop));
  return rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (node.op == Op::Unwindow) {
      return gather_windows({graph, node.operands[0]}, node);
    }
    if (node.op != Op::Scatter) {
      return Value();
    }
    const Value values(graph, node.operands[0]);
    const int64_t turns = values.size(node.axis());
    const bool is_fixed =
        !is_sized(graph.extents(), values.shape()) && !is_sized(graph.extents(), node.shape);
    if (turns > kMostTurns && is_fixed && !is_done_in_place(loop.graph, users, id)) {
      return sort_scatter(values, {graph, node.operands[1]}, node);
    }
    return Value();
  });
}

}  // namespace loopfuse
