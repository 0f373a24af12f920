#pragma once

#include <algorithm>

#include "ir/loop.h"

/// Whether a node's operands fit its result and its attributes, for the op table.
namespace loopfuse::checks {

inline const Node& first(const Graph& graph, const Node& node) { return graph[node.operands[0]]; }
inline const Node& last(const Graph& graph, const Node& node) {
  return graph[node.operands.back()];
}

inline bool same_type(const Node& a, const Node& b) {
  return a.dtype == b.dtype && a.shape == b.shape;
}

inline bool agree_off_axis(Shape a, const Shape& b, int axis) {
  if (a.size() != b.size()) {
    return false;
  }
  a.at(axis) = b.at(axis);
  return a == b;
}

inline bool stretches_to(const Shape& small, const Shape& large) {
  return std::ranges::equal(small, large, [](int64_t a, int64_t b) { return a == 1 || a == b; });
}

inline bool leaf(const Graph& /*graph*/, const Node& node) { return node.operands.empty(); }

inline bool elementwise(const Graph& graph, const Node& node) {
  for (int i = 0; i < count_of(node.operands); ++i) {
    const Node& operand = graph[node.operands[i]];
    const bool is_condition = (node.op == Op::Where || node.op == Op::Branch) && i == 0;
    const DType wanted = is_condition ? DType::Bool : last(graph, node).dtype;
    if (operand.shape != node.shape || operand.dtype != wanted) {
      return false;
    }
  }
  return true;
}

inline bool same_count(const Graph& graph, const Node& node) {
  return first(graph, node).elements() == node.elements();
}

inline bool broadcast(const Graph& graph, const Node& node) {
  return stretches_to(first(graph, node).shape, node.shape);
}

inline bool reduction(const Graph& graph, const Node& node) {
  return stretches_to(node.shape, first(graph, node).shape);
}

inline bool slice(const Graph& graph, const Node& node) {
  const int64_t start = node.attributes[1];
  const int64_t end = start + (node.shape[node.axis()] - 1) * node.attributes[2];
  return std::min(start, end) >= 0 && std::max(start, end) < first(graph, node).shape[node.axis()];
}

inline bool prefix(const Graph& graph, const Node& node) {
  return agree_off_axis(first(graph, node).shape, node.shape, node.axis());
}

inline bool update(const Graph& graph, const Node& node) {
  const Node& history = first(graph, node);
  const Node& stored = last(graph, node);
  return (history.op == Op::State || history.op == Op::Update) && same_type(history, node) &&
         same_type(stored, node);
}

inline bool has_windows(const Node& windows, const Node& whole, const Ints& attributes) {
  const int64_t axis = attributes[0];
  const int64_t last_start = (windows.shape[axis + 1] - 1) * attributes[1];
  const int64_t span = (windows.shape[axis] - 1) * attributes[2];
  return windows.rank() == whole.rank() + 1 && last_start + span < whole.shape[axis];
}

inline bool window(const Graph& graph, const Node& node) {
  return has_windows(node, first(graph, node), node.attributes);
}

inline bool unwindow(const Graph& graph, const Node& node) {
  return has_windows(first(graph, node), node, node.attributes);
}

inline bool concat(const Graph& graph, const Node& node) {
  return std::ranges::all_of(node.operands, [&](Id part) {
    return graph[part].dtype == node.dtype &&
           agree_off_axis(graph[part].shape, node.shape, node.axis());
  });
}

/// For a gather or a scatter.
inline bool indexing(const Graph& graph, const Node& node) {
  const Node& values = first(graph, node);
  const Node& index = last(graph, node);
  return index.dtype == DType::Int64 && agree_off_axis(values.shape, node.shape, node.axis()) &&
         index.shape == (node.op == Op::Gather ? node.shape : values.shape);
}

inline bool matmul(const Graph& graph, const Node& node) {
  const Node& a = first(graph, node);
  const Node& b = last(graph, node);
  const bool batches_agree = node.rank() == 2 || (node.rank() == 3 && a.shape[0] == b.shape[0]);
  return batches_agree && a.dtype == b.dtype && a.rank() == b.rank() &&
         a.shape.back() == b.shape[b.rank() - 2];
}

inline bool total(const Graph& graph, const Node& node) {
  return std::ranges::all_of(node.operands, [&](Id term) { return same_type(graph[term], node); });
}

inline bool order(const Graph& graph, const Node& node) {
  const Node& keys = first(graph, node);
  return node.dtype == DType::Int64 && keys.rank() == 3 && keys.shape[1] == 1 &&
         agree_off_axis(keys.shape, node.shape, 2) && node.shape[2] <= keys.shape[2];
}

/// For a routine whose last operand is a batch of lines of integers.
inline bool keyed(const Graph& graph, const Node& node) {
  const Node& keys = last(graph, node);
  return keys.dtype == DType::Int64 && keys.rank() == 3 && keys.shape[1] == 1 && node.rank() == 3 &&
         node.shape[0] == keys.shape[0];
}

/// A fourth axis is for rows that share vectors.
inline bool is_batch_of_squares(const Node& node) {
  return (node.rank() == 3 || node.rank() == 4) && node.shape[1] == node.shape[2] &&
         is_float(node.dtype);
}

inline bool factors(const Graph& graph, const Node& node) {
  const Node& matrix = first(graph, node);
  return is_batch_of_squares(matrix) && agree_off_axis(matrix.shape, node.shape, 1);
}

inline bool solve(const Graph& graph, const Node& node) {
  const Node& matrix = first(graph, node);
  return is_batch_of_squares(matrix) && matrix.dtype == node.dtype &&
         same_type(last(graph, node), node) && agree_off_axis(matrix.shape, node.shape, 2);
}

inline bool host(const Graph& /*graph*/, const Node& node) {
  return node.attributes.size() == HostParts::kHeader + node.operands.size();
}

inline bool custom(const Graph& graph, const Node& node) {
  const int64_t inputs = node.attributes[0];
  const int64_t outputs = node.attributes[1];
  const int64_t of_forward_rule = count_of(node.operands) - (1 + 2 * inputs + outputs);
  return (of_forward_rule == 0 || of_forward_rule == inputs + 1) &&
         same_type(first(graph, node), node);
}

}  // namespace loopfuse::checks
