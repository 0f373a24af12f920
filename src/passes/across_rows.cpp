#include "passes/across_rows.h"

#include <algorithm>
#include <functional>

namespace loopfuse {
namespace {

/// The order of `rank` axes that takes one from position `from` to position `to`.
Ints moving(int rank, int from, int to) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return order;
}

/// Moves the last axis in front of `axis`, and joins the two.
Value merge_lanes_into(Value x, int axis) {
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  shape[axis] *= x.size(-1);
  return reshape(permute(x, moving(x.rank(), x.rank() - 1, axis)), shape);
}

Value split_lanes_from(Value x, int axis, int64_t lanes) {
  Shape shape = x.shape();
  shape[axis] /= lanes;
  shape.insert(shape.begin() + axis, lanes);
  return permute(reshape(x, shape), moving(count_of(shape), axis, count_of(shape) - 1));
}

class LaneAdder {
 public:
  LaneAdder(const Loop& loop, int64_t lanes, const TapePorts& tape)
      : loop_(loop),
        lanes_(lanes),
        taped_inputs_(loop.inputs.size()),
        taped_outputs_(loop.outputs.size()),
        input_nodes_(loop.inputs.size()) {
    std::vector<bool>& taped = tape.are_inputs ? taped_inputs_ : taped_outputs_;
    std::copy_backward(tape.by_row.begin(), tape.by_row.end(), taped.end());
    by_row_ = nodes_by_row(loop, taped_inputs_);
  }

  Loop run() && {
    Loop result = rewrite(loop_, std::bind_front(&LaneAdder::visit, this));
    for (int i = 0; i < count_of(result.inputs); ++i) {
      result.inputs[i].node = input_nodes_[i];
    }
    for (int i = 0; i < count_of(result.carries); ++i) {
      const Carry& old = loop_.carries[i];
      Carry& carry = result.carries[i];
      if (by_row_[old.state]) {
        carry.initial = with_lanes(result.value(carry.initial), old.initial).id();
        carry.next = with_lanes(result.value(carry.next), old.next).id();
      }
    }
    for (int i = 0; i < count_of(result.outputs); ++i) {
      result.outputs[i].node = output(i, result.value(result.outputs[i].node)).id();
    }
    return remove_dead_nodes(result);
  }

 private:
  /// `x` is what the node `old` has become.
  [[nodiscard]] Value with_lanes(Value x, Id old) const { return by_row_[old] ? x : repeated(x); }

  [[nodiscard]] Value repeated(Value x) const {
    Shape shape = x.shape();
    shape.push_back(lanes_);
    return broadcast(unsqueeze(x, x.rank()), shape);
  }

  [[nodiscard]] Value output(int position, Value x) const {
    const Port& port = loop_.outputs[position];
    if (port.row_axis >= 0) {
      return merge_lanes_into(with_lanes(x, port.node), port.row_axis);
    }
    if (taped_outputs_[position]) {
      return with_lanes(x, port.node);
    }
    const Shape& shape = loop_.graph[port.node].shape;
    return by_row_[port.node] ? reshape(slice(x, x.rank() - 1, 0, 1), shape) : x;
  }

  Value input(Graph& graph, Node& node) {
    const int position = node.axis();
    const int row_axis = loop_.inputs[position].row_axis;
    if (row_axis >= 0) {
      node.shape[row_axis] *= lanes_;
    } else if (taped_inputs_[position]) {
      node.shape.push_back(lanes_);
    }
    const Value port = build(graph, node);
    input_nodes_[position] = port.id();
    if (row_axis < 0) {
      return port;
    }
    const Value transposed = split_lanes_from(port, row_axis, lanes_);
    if (port.elements() == lanes_) {
      return transposed;
    }
    return is_float(node.dtype) ? detach(transposed) : transposed;  // a copy, to read lanes once
  }

  static Value product(Value a, Value b) {
    const int last = a.rank() - 2;  // of a matrix, without the lanes
    const Value terms = unsqueeze(a, last) * unsqueeze(transpose(b, last - 1, last), last - 1);
    Shape shape = a.shape();
    shape[last] = b.size(last);
    return reshape(sum(terms, {last + 1}), shape);
  }

  /// A total over rows.
  Value shared_total(Graph& graph, const Node& node, const Node& old) const {
    constexpr int64_t kMostBytesWithLanes = 16 << 10;  // so that the total stays in cache
    const Value in_use = build(
        graph, {.op = Op::InUse, .dtype = DType::Bool, .shape = {lanes_}, .level = Level::Row});
    const auto total_of = [&](Value term) {
      Node total = node;
      total.operands = {term.id()};
      total.shape = term.shape();
      return build(graph, total);
    };
    const auto add_lanes = [&](Value x) { return reshape(sum(x, {node.rank()}), node.shape); };
    Value result;
    for (int i = 0; i < count_of(node.operands); ++i) {
      const Value term(graph, node.operands[i]);
      Value part;
      if (term.op() == Op::Scatter && combine_of(term.node()) == Combine::Add &&
          by_row_[old.operands[i]]) {
        const int axis = term.node().axis();
        part = total_of(scatter(merge_lanes_into(where(in_use, term.operand(0), 0), axis),
                                merge_lanes_into(term.operand(1), axis), axis, node.shape[axis],
                                Combine::Add));
      } else {
        const Value used = where(in_use, with_lanes(term, old.operands[i]), 0);
        const bool is_small = used.node().bytes() <= kMostBytesWithLanes;
        part = is_small ? add_lanes(total_of(used)) : total_of(add_lanes(used));
      }
      result = result ? result + part : part;
    }
    return result;
  }

  Value visit(Graph& graph, Node& node, Id id) {
    const Node& old = loop_.graph[id];
    if (node.op == Op::Input) {
      return input(graph, node);
    }
    if (node.op == Op::Total && node.level == Level::Shared) {
      return shared_total(graph, node, old);
    }
    if (!by_row_[id]) {
      return {};
    }
    for (int i = 0; i < count_of(node.operands); ++i) {
      node.operands[i] = with_lanes({graph, node.operands[i]}, old.operands[i]).id();
    }
    if (node.op == Op::Matmul) {
      return product({graph, node.operands[0]}, {graph, node.operands[1]});
    }
    if (node.op == Op::Permute) {
      node.attributes.push_back(node.rank());
    }
    node.shape.push_back(lanes_);
    return {};
  }

  const Loop& loop_;
  int64_t lanes_;
  std::vector<bool> taped_inputs_;
  std::vector<bool> taped_outputs_;
  std::vector<Id> input_nodes_;
  NodeSet by_row_;
};

}  // namespace

NodeSet nodes_by_row(const Loop& loop, const std::vector<bool>& inputs) {
  const Graph& graph = loop.graph;
  NodeSet by_row(graph.size());
  for (int i = 0; i < count_of(loop.inputs); ++i) {
    by_row[loop.inputs[i].node] = loop.inputs[i].row_axis >= 0 || (!inputs.empty() && inputs[i]);
  }
  const auto differs = [&](Id id) -> bool { return by_row[id]; };
  for (NodeSet before; before != by_row;) {
    before = by_row;
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.op == Op::State || node.op == Op::Final) {
        const Carry& carry = loop.carries[node.attributes[0]];
        by_row[id] = differs(carry.initial) || differs(carry.next);
      } else if (node.level != Level::Shared && node.op != Op::Input) {
        by_row[id] = std::ranges::any_of(node.operands, differs);
      }
    }
  }
  return by_row;
}

Loop across_rows(const Loop& loop, int64_t lanes, const TapePorts& tape) {
  return LaneAdder(loop, lanes, tape).run();
}

}  // namespace loopfuse
