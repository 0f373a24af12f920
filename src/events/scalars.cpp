#include "events/scalars.h"

#include <algorithm>

#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

using Operands = std::vector<Scalars>;

Value as_number(Value x) { return cast(x, DType::Float64); }

Value as_type(Value x, DType dtype) {
  if (dtype == DType::Int64 && x.dtype() != DType::Bool) {
    return trunc(x);
  }
  return cast(x, dtype == DType::Bool ? dtype : DType::Float64);
}

[[noreturn]] void refuse(const Node& node, std::string_view reason) {
  throw Unsupported(text("line {}: {}", node.origin.line, reason));
}

[[noreturn]] void refuse_mixing(const Node& node) {
  refuse(node, text("`{}` is not elementwise, but each neuron may read only its own values",
                    info(node.op).name));
}

bool is_own(Axis axis) { return axis == Axis::Uniform || axis == Axis::Numbers; }

/// The node's scalars, from `value_at(position)`.
template <class ValueAt>
Scalars tabulate(const Node& node, std::vector<Axis> axes, ValueAt value_at) {
  for (const Axis shared : {Axis::Trials, Axis::Neurons}) {
    if (std::ranges::count(axes, shared) > 1) {
      refuse(node, text("a value has shape ({}), not one element per neuron", join(node.shape)));
    }
  }
  Scalars result{.shape = node.shape, .axes = std::move(axes)};
  const Shape own = result.own_shape();
  const Ints strides = contiguous_strides(own);
  for (int64_t element = 0; element < element_count(own); ++element) {
    Ints position(own.size());
    for (int axis = 0; axis < count_of(own); ++axis) {
      position[axis] = element / strides[axis] % own[axis];
    }
    result.values.push_back(value_at(position));
  }
  return result;
}

Scalars uniform(const Node& node, Value value) {
  return {node.shape, std::vector(node.shape.size(), Axis::Uniform), {value}};
}

/// The axes of operands that meet element by element.
std::vector<Axis> common_axes(const Node& node, const Operands& operands) {
  std::vector<Axis> axes(node.shape.size(), Axis::Uniform);
  for (const Scalars& operand : operands) {
    for (int i = 0; i < count_of(axes); ++i) {
      if (axes[i] == Axis::Uniform) {
        axes[i] = operand.axes[i];
      } else if (operand.axes[i] != Axis::Uniform && operand.axes[i] != axes[i]) {
        refuse(node,
               "an axis of neurons, trials or a synapse's numbers meets one of another kind, but "
               "each neuron may read only its own values");
      }
    }
  }
  return axes;
}

/// Integers and floats all become float64.
Value apply(const Node& node, Values operands) {
  switch (node.op) {
    case Op::Cast:
      return as_type(operands[0], node.dtype);
    case Op::And:
    case Op::Or:
    case Op::Not:
      if (node.dtype != DType::Bool) {
        refuse(node, "bit operations on integers are not supported in a neuron");
      }
      return elementwise(node.op, {operands.begin(), operands.end()});
    case Op::Where:
      return as_type(where(operands[0], as_number(operands[1]), as_number(operands[2])),
                     node.dtype);
    default:
      break;
  }
  if (info(node.op).spelling.empty()) {
    refuse_mixing(node);
  }
  std::ranges::transform(operands, operands.begin(), as_number);
  return as_type(elementwise(node.op, {operands.begin(), operands.end()}), node.dtype);
}

Scalars mapped(const Node& node, const Operands& operands) {
  return tabulate(node, common_axes(node, operands), [&](const Ints& position) {
    Values values;
    for (const Scalars& operand : operands) {
      values.push_back(operand.at(position));
    }
    return apply(node, values);
  });
}

/// Only axes of extent one may come and go.
Scalars reshaped(const Node& node, const Scalars& source) {
  const bool is_uniform =
      std::ranges::all_of(source.axes, [](Axis axis) { return axis == Axis::Uniform; });
  if (is_uniform) {
    return uniform(node, source.values[0]);
  }
  if (squeezed(node.shape) != squeezed(source.shape)) {
    refuse_mixing(node);
  }
  Scalars result{.shape = node.shape, .values = source.values};
  int from = 0;
  for (const int64_t extent : node.shape) {
    while (extent != 1 && source.shape[from] == 1) {
      ++from;
    }
    result.axes.push_back(extent == 1 ? Axis::Uniform : source.axes[from++]);
  }
  return result;
}

Scalars permuted(const Node& node, const Scalars& source) {
  const Ints& order = node.attributes;
  std::vector<Axis> axes;
  for (const int64_t axis : order) {
    axes.push_back(source.axes[axis]);
  }
  return tabulate(node, axes, [&](const Ints& position) {
    Ints from(order.size());
    for (int i = 0; i < count_of(order); ++i) {
      from[order[i]] = position[i];
    }
    return source.at(from);
  });
}

Scalars sliced(const Node& node, const Scalars& source) {
  const int axis = node.axis();
  if (!is_own(source.axes[axis])) {
    refuse(node,
           "indexing picks among neurons or trials, but each neuron may read only its own values. "
           "A synapse's numbers are `w[..., 0]`, `w[..., 1]` and so on");
  }
  std::vector<Axis> axes = source.axes;
  if (node.shape[axis] == 1) {
    axes[axis] = Axis::Uniform;
  }
  const int64_t start = node.attributes[1];
  const int64_t step = node.attributes[2];
  return tabulate(node, axes, [&](Ints position) {
    position[axis] = start + step * position[axis];
    return source.at(position);
  });
}

Scalars concatenated(const Node& node, const Operands& parts) {
  const int axis = node.axis();
  std::vector<Axis> axes = common_axes(node, parts);
  if (!is_own(axes[axis])) {
    refuse_mixing(node);
  }
  axes[axis] = Axis::Numbers;
  return tabulate(node, axes, [&](Ints position) {
    auto part = parts.begin();
    for (; position[axis] >= part->shape[axis]; ++part) {
      position[axis] -= part->shape[axis];
    }
    return part->at(position);
  });
}

Scalars reduced(const Node& node, Scalars source) {
  const Op combine = node.op == Op::Sum ? Op::Add : Op::Maximum;
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (node.shape[axis] == source.shape[axis]) {
      continue;
    }
    if (source.axes[axis] != Axis::Numbers) {
      refuse_mixing(node);
    }
    std::vector<Axis> axes = source.axes;
    axes[axis] = Axis::Uniform;
    Scalars total = tabulate(node, axes, [&](Ints position) {
      Value so_far = as_number(source.at(position));
      while (++position[axis] < source.shape[axis]) {
        so_far = elementwise(combine, {so_far, as_number(source.at(position))});
      }
      return as_type(so_far, node.dtype);
    });
    source.axes = std::move(total.axes);
    source.values = std::move(total.values);
  }
  source.shape = node.shape;
  return source;
}

Scalars scalars_of(Graph& graph, const Node& node, const Operands& operands) {
  switch (node.op) {
    case Op::Constant: {
      const DType dtype = node.dtype == DType::Bool ? node.dtype : DType::Float64;
      return uniform(node, constant(graph, node.number, dtype));
    }
    case Op::Cotangent:
      if (node.attributes[0] != kOfOwnRule) {
        refuse(node, "a custom autograd.Function is not supported in a neuron");
      }
      return uniform(node, constant(graph, 0, DType::Float64));
    case Op::Custom:  // one of our own, whose value has the same derivative but for edge cases
    case Op::TangentOf:
    case Op::Detach:  // of a comparison, or in a composite such as `//`: jumps need gradients
      return operands[0];
    case Op::Broadcast:
      return {node.shape, operands[0].axes, operands[0].values};
    case Op::Reshape:
      return reshaped(node, operands[0]);
    case Op::Permute:
      return permuted(node, operands[0]);
    case Op::Slice:
      return sliced(node, operands[0]);
    case Op::Concat:
      return concatenated(node, operands);
    case Op::Sum:
    case Op::Max:
      return reduced(node, operands[0]);
    default:
      if (node.kind() != OpKind::Elementwise) {
        refuse_mixing(node);
      }
      return mapped(node, operands);
  }
}

}  // namespace

Shape Scalars::own_shape() const {
  Shape own;
  for (int i = 0; i < count_of(axes); ++i) {
    own.push_back(axes[i] == Axis::Numbers ? shape[i] : 1);
  }
  return own;
}

Value Scalars::at(const Ints& position) const {
  int64_t element = 0;
  for (int i = 0; i < count_of(axes); ++i) {
    if (axes[i] == Axis::Numbers) {
      element = element * shape[i] + position[i];
    }
  }
  return values[element];
}

std::vector<Scalars> to_scalars(const Loop& recorded, const std::vector<Scalars>& inputs,
                                Graph& graph) {
  std::vector<Scalars> scalars(recorded.graph.size());
  for (int i = 0; i < count_of(inputs); ++i) {
    scalars[recorded.inputs[i].node] = inputs[i];
  }
  for (Id id = 0; id < recorded.graph.size(); ++id) {
    const Node& node = recorded.graph[id];
    if (node.op == Op::Input) {
      continue;
    }
    Operands operands;
    for (const Id operand : node.operands) {
      operands.push_back(scalars[operand]);
    }
    graph.set_origin(node.origin);
    scalars[id] = scalars_of(graph, node, operands);
  }
  return scalars;
}

}  // namespace loopfuse::events
