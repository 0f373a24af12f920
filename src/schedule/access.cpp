#include "schedule/access.h"

#include "ir/error.h"

namespace loopfuse {
namespace {

/// New axes take their elements from runs of old axes that follow each other in memory.
std::optional<Ints> reshaped_strides(const Shape& from, const Ints& strides, const Shape& to) {
  Ints result(to.size());
  int old_axis = count_of(from);
  int64_t available = 1;  // elements left in the current run
  int64_t stride = 1;
  for (int axis = count_of(to) - 1; axis >= 0; --axis) {
    while (available % to[axis] != 0) {
      --old_axis;
      if (available == 1) {
        stride = strides[old_axis];
      } else if (from[old_axis] != 1 && strides[old_axis] != stride * available) {
        return std::nullopt;
      }
      available *= from[old_axis];
    }
    result[axis] = stride;
    stride *= to[axis];
    available /= to[axis];
  }
  return result;
}

}  // namespace

std::optional<Access> access_of_view(const Graph& graph, const Node& view, const Shape& operand,
                                     Access access) {
  const Ints old = access.strides;
  switch (view.op) {
    case Op::Reshape: {
      std::optional<Ints> strides = reshaped_strides(operand, old, view.shape);
      if (!strides) {
        return std::nullopt;
      }
      access.strides = std::move(*strides);
      break;
    }
    case Op::Permute:
      for (int axis = 0; axis < view.rank(); ++axis) {
        access.strides[axis] = old[view.attributes[axis]];
      }
      break;
    case Op::Broadcast:
      for (int axis = 0; axis < view.rank(); ++axis) {
        access.strides[axis] = operand[axis] == 1 ? 0 : old[axis];
      }
      break;
    case Op::Slice:
      access.advance(view.attributes[1] * old[view.axis()], graph.extents());
      access.strides[view.axis()] *= view.attributes[2];
      break;
    case Op::Prefix:
      break;
    case Op::Window:
      access.strides[view.axis()] *= view.attributes[1];
      access.strides.insert(access.strides.begin() + view.axis(),
                            old[view.axis()] * view.attributes[2]);
      break;
    default:
      throw InternalError("not a view");
  }
  return access;
}

std::optional<Access> access_of_operand(const Graph& graph, const Node& node,
                                        const Access& access) {
  Node view{.op = node.op, .shape = graph[node.operands[0]].shape, .attributes = node.attributes};
  if (node.op == Op::Permute) {
    for (int axis = 0; axis < node.rank(); ++axis) {
      view.attributes[node.attributes[axis]] = axis;
    }
  } else if (node.op != Op::Reshape) {
    view.op = node.op == Op::Unwindow ? Op::Window : Op::Broadcast;
  }
  return access_of_view(graph, view, node.shape, access);
}

}  // namespace loopfuse
