#include "ode/jacobian.h"

#include <algorithm>
#include <numeric>

#include "ir/error.h"
#include "ir/text.h"
#include "passes/simplify.h"
#include "passes/split_rows.h"

namespace loopfuse::ode {
namespace {

constexpr int64_t kMostVariables = 256;  // a factorisation keeps two such matrices on the stack

/// The axes that all states share, and that the function never mixes.
Ints batch_axes_of(const Loop& body, const std::vector<Shape>& shapes) {
  const Loop values = simplify(body);
  std::vector<int> inputs(shapes.size());
  std::iota(inputs.begin(), inputs.end(), 1);
  Ints axes;
  for (int axis = 0; axis < count_of(shapes[0]); ++axis) {
    const bool is_shared = std::ranges::all_of(shapes, [&](const Shape& shape) {
      return axis < count_of(shape) && shape[axis] == shapes[0][axis];
    });
    if (is_shared && (shapes[0][axis] == 1 || keeps_apart(values, inputs, axis))) {
      axes.push_back(axis);
    }
  }
  return axes;
}

bool is_users_function(const Graph& graph, const Node& node) {
  return node.op == Op::Custom &&
         graph[CustomParts(node).cotangents[0]].attributes[0] != kOfOwnRule;
}

Value detached_with_tangent(Value x) { return with_tangent_of(detach(x), x); }

}  // namespace

Systems::Systems(const Loop& body, int states) {
  std::vector<Shape> shapes;
  for (const Port& port : std::span(body.inputs).subspan(1, states)) {
    shapes.push_back(body.graph[port.node].shape);
  }
  const Ints batch = batch_axes_of(body, shapes);
  batch_axes_ = count_of(batch);
  for (const int64_t axis : batch) {
    count_ *= shapes[0][axis];
  }
  for (const Shape& shape : shapes) {
    Part part{batch, {}, variables_, element_count(shape) / count_};
    for (int64_t axis = 0; axis < count_of(shape); ++axis) {
      if (std::ranges::count(batch, axis) == 0) {
        part.order.push_back(axis);
      }
    }
    for (const int64_t axis : part.order) {
      part.shape.push_back(shape[axis]);
    }
    variables_ += part.count;
    parts_.push_back(std::move(part));
  }
  if (variables_ > kMostVariables) {
    throw Unsupported(text("a stiff method takes at most {} variables that interact, but has {}",
                           kMostVariables, variables_));
  }
}

Value Systems::pack_columns(const Values& states, int64_t columns) const {
  Values blocks;
  for (size_t i = 0; i < parts_.size(); ++i) {
    Ints order = joined(parts_[i].order, {-1});
    std::ranges::for_each(order, [](int64_t& axis) { ++axis; });
    blocks.push_back(reshape(permute(states[i], order), {count_, parts_[i].count, columns}));
  }
  return concat(blocks, 1);
}

Value Systems::pack(const Values& states) const {
  Values columns;
  for (const Value& state : states) {
    columns.push_back(unsqueeze(state, 0));
  }
  return pack_columns(columns, 1);
}

Values Systems::unpack(Value columns) const {
  Values states;
  for (const Part& part : parts_) {
    const Value own = slice(columns, 1, part.start, part.count);
    states.push_back(unpermute(reshape(own, part.shape), part.order));
  }
  return states;
}

Value Systems::jacobian(const Loop& function, const Values& arguments) const {
  Graph& graph = arguments[0].graph();
  const DType dtype = arguments[1].dtype();
  const int64_t columns = variables_ + 1;
  Values directions{cast(equal(iota(graph, columns), static_cast<double>(variables_)), dtype)};
  // One direction moves the same variable of every system.
  for (const Part& part : parts_) {
    const Shape table{columns, part.count};
    const Value is_own = equal(positions(graph, table, 0),
                               positions(graph, table, 1) + static_cast<double>(part.start));
    Shape shape = part.shape;
    std::fill_n(shape.begin(), batch_axes_, 1);
    const Value each = reshape(cast(is_own, dtype), joined({columns}, shape));
    Ints order = joined({-1}, part.order);
    std::ranges::for_each(order, [](int64_t& axis) { ++axis; });
    directions.push_back(unpermute(broadcast(each, joined({columns}, part.shape)), order));
  }
  return pack_columns(push_forward(function, arguments, directions, columns), columns);
}

Loop looking_through(const Loop& function) {
  return rewrite(function, [](Graph& graph, Node& node, Id) {
    if (node.op == Op::Detach) {
      return detached_with_tangent({graph, node.operands[0]});
    }
    if (!is_users_function(graph, node)) {
      return Value();
    }
    const Value result = build(graph, node);
    return with_tangent_of(result, result + detached_with_tangent(result.operand(0) - result));
  });
}

bool hides_derivatives(const Loop& function, int moving) {
  const Graph& graph = function.graph;
  const NodeSet live = live_nodes(function);
  const NodeSet moves = downstream_of(
      graph, [&](Id id) { return graph[id].op == Op::Input && graph[id].attributes[0] < moving; });
  for (Id id = 0; id < graph.size(); ++id) {
    const bool is_cut = graph[id].op == Op::Detach || is_users_function(graph, graph[id]);
    if (live[id] && moves[id] && is_cut) {
      return true;
    }
  }
  return false;
}

}  // namespace loopfuse::ode
