#include "passes/map_members.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse {
namespace {

NodeSet find_mapped(const Loop& loop, const PortSet& inputs) {
  const Graph& graph = loop.graph;
  NodeSet leaves(graph.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    leaves[loop.inputs.at(i).node] = inputs[i];
  }
  while (true) {
    NodeSet mapped = downstream_of(graph, [&](Id id) -> bool { return leaves[id]; });
    const NodeSet before = leaves;
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.op == Op::State || node.op == Op::Final) {
        const Carry& carry = loop.carries.at(node.attributes[0]);
        leaves[id] = mapped[carry.initial] || mapped[carry.next];
      } else if (node.op == Op::Custom && mapped[id]) {
        const CustomParts parts(node);
        for (const auto placeholders : {parts.cotangents, parts.input_tangents}) {
          std::ranges::for_each(placeholders, [&](Id each) { leaves[each] = true; });
        }
      } else if (node.op == Op::Update && mapped[id]) {
        leaves[stored_by(graph, node).back()] = true;  // a broadcast of it could not store in place
      }
    }
    if (leaves == before) {
      return mapped;
    }
  }
}

/// The first two axes as one.
Value merged(Value x) {
  Shape shape(x.shape().begin() + 1, x.shape().end());
  shape[0] *= x.size(0);
  return reshape(x, shape);
}

class Mapper {
 public:
  Mapper(const Loop& loop, const PortSet& inputs, int64_t members)
      : loop_(loop),
        mapped_(find_mapped(loop, inputs)),
        is_term_(terms_of_totals(loop)),
        members_(members) {}

  [[nodiscard]] MappedLoop run() const {
    MappedLoop result;
    result.loop = rewrite(loop_, [&](Graph& graph, Node& node, Id id) {
      return mapped_[id] ? map_node(graph, node, id) : Value();
    });
    for (size_t i = 0; i < loop_.carries.size(); ++i) {
      const Carry& old = loop_.carries[i];
      if (Carry& carry = result.loop.carries[i]; mapped_[old.state]) {
        carry.initial = for_each_member(result.loop.value(carry.initial), old.initial).id();
        carry.next = for_each_member(result.loop.value(carry.next), old.next).id();
      }
    }
    for (const Port& port : loop_.outputs) {
      result.outputs.push_back(mapped_[port.node]);
    }
    result.loop = remove_dead_nodes(result.loop);
    return result;
  }

 private:
  [[nodiscard]] Shape with_members(Shape shape) const {
    shape.insert(shape.begin(), members_);
    return shape;
  }

  [[nodiscard]] Value for_each_member(Value value, Id old) const {
    return mapped_[old] ? value : broadcast(value, with_members(value.shape()));
  }

  Value map_node(Graph& graph, Node node, Id id) const {
    const std::vector<Id>& old = loop_.graph[id].operands;
    node.shape = with_members(node.shape);
    if (node.op == Op::Matmul && !is_term_[id]) {
      if (const Value product = with_common_matrix(graph, node, old)) {
        return product;
      }
    }
    for (size_t i = 0; i < old.size(); ++i) {
      node.operands[i] = for_each_member({graph, node.operands[i]}, old[i]).id();
    }
    const bool has_batch_already = node.op == Op::Matmul && node.rank() > 3;
    if (has_batch_already || node.kind() == OpKind::Routine) {
      return in_one_batch(graph, std::move(node));
    }
    if (node.op == Op::Branch && mapped_[old[0]]) {
      node.op = Op::Where;
    }
    shift_axes(node);
    return build(graph, std::move(node));
  }

  /// One product for all members, if they share a matrix.
  Value with_common_matrix(Graph& graph, const Node& node, const std::vector<Id>& old) const {
    const Value a(graph, node.operands[0]);
    const Value b(graph, node.operands[1]);
    if (node.rank() == 3 && !mapped_[old[1]]) {
      return reshape(matmul(merged(a), b), node.shape);
    }
    if (node.rank() == 3 && !mapped_[old[0]] && a.level() < b.level()) {
      const Value turned = matmul(merged(transpose(b)), transpose(a));
      return transpose(reshape(turned, {members_, b.size(-1), a.size(0)}));
    }
    return {};
  }

  static Value in_one_batch(Graph& graph, Node node) {
    const Shape shape = node.shape;
    for (Id& operand : node.operands) {
      operand = merged({graph, operand}).id();
    }
    node.shape.erase(node.shape.begin());
    node.shape[0] *= shape[0];
    return reshape(build(graph, std::move(node)), shape);
  }

  static void shift_axes(Node& node) {
    switch (node.op) {
      case Op::Permute:
        for (int64_t& axis : node.attributes) {
          ++axis;
        }
        node.attributes.insert(node.attributes.begin(), 0);
        break;
      case Op::Slice:
      case Op::Prefix:
      case Op::Unprefix:
      case Op::Window:
      case Op::Concat:
      case Op::Unwindow:
      case Op::Gather:
      case Op::Scatter:
        ++node.attributes[0];
        break;
      default:
        break;
    }
  }

  const Loop& loop_;
  NodeSet mapped_;
  NodeSet is_term_;  // such a product must stay one, to add into its total
  int64_t members_;
};

}  // namespace

MappedLoop map_members(const Loop& loop, const PortSet& inputs, int64_t members) {
  if (is_sized(loop.graph.extents(), members)) {
    throw Unsupported("this number of members cannot be told from the length of a history");
  }
  return Mapper(loop, inputs, members).run();
}

}  // namespace loopfuse
