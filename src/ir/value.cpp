#include "ir/value.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse {
namespace {

bool is_constant(const Node& node, double number) {
  return node.op == Op::Constant && node.number == number;
}

/// The operand that `node` merely repeats, or -1.
Id repeated_operand(const Graph& graph, const Node& node) {
  if (node.operands.empty()) {
    return -1;
  }
  const Id first = node.operands[0];
  const bool same_shape = graph[first].shape == node.shape;
  switch (node.op) {
    case Op::Reshape:
    case Op::Broadcast:
    case Op::Sum:
    case Op::Max:
    case Op::Concat:
      return same_shape ? first : -1;
    case Op::Slice:
      return same_shape && node.attributes[2] == 1 ? first : -1;
    case Op::Permute:
      return std::ranges::is_sorted(node.attributes) ? first : -1;
    case Op::Cast:
      return graph[first].dtype == node.dtype ? first : -1;
    case Op::Detach:
      return graph[first].op == Op::Constant || !is_float(node.dtype) ? first : -1;
    case Op::Mul:
      if (is_constant(graph[first], 1)) {
        return node.operands[1];
      }
      [[fallthrough]];
    case Op::Div:
      return is_constant(graph[node.operands[1]], 1) ? first : -1;
    default:
      return -1;
  }
}

Shape with_extent(Shape shape, int axis, int64_t extent) {
  shape.at(axis) = extent;
  return shape;
}

Value reduce(Op op, Value x, const Ints& axes) {
  Shape shape = x.shape();
  for (const int64_t axis : axes) {
    shape.at(axis) = 1;
  }
  return derive(op, {x}, shape);
}

Value part(Op op, Value z) {
  return build(z.graph(),
               {.op = op, .operands = {z.id()}, .dtype = real_type(z.dtype()), .shape = z.shape()});
}

}  // namespace

Value build(Graph& graph, Node node) {
  if (const Id same = repeated_operand(graph, node); same >= 0) {
    return {graph, same};
  }
  if (node.kind() == OpKind::View) {
    const Value source(graph, node.operands[0]);
    if (source.op() == Op::Constant) {
      return constant(graph, source.node().number, node.dtype, node.shape);
    }
    if (node.op == source.op() && (node.op == Op::Reshape || node.op == Op::Broadcast)) {
      return derive(node.op, {source.operand(0)}, node.shape);
    }
    if (node.op == Op::Permute && source.op() == Op::Permute) {
      Ints order;
      for (const int64_t axis : node.attributes) {
        order.push_back(source.node().attributes[axis]);
      }
      return permute(source.operand(0), order);
    }
  }
  return {graph, graph.add(std::move(node))};
}

Value derive(Op op, const Values& operands, Shape shape, Ints attributes) {
  Node node{.op = op,
            .dtype = operands[0].dtype(),
            .shape = std::move(shape),
            .attributes = std::move(attributes)};
  for (const Value& operand : operands) {
    node.operands.push_back(operand.id());
  }
  return build(operands[0].graph(), std::move(node));
}

Value constant(Graph& graph, double number, DType dtype, Shape shape) {
  if (real_type(dtype) == DType::Float32) {
    number = static_cast<float>(number);
  } else if (dtype == DType::Bool) {
    number = number != 0 ? 1 : 0;
  } else if (dtype == DType::Int64) {
    if (!(number > -0x1p53 && number < 0x1p53)) {
      throw Unsupported("an integer constant is too large");
    }
    number = static_cast<double>(static_cast<int64_t>(number));
  }
  return build(graph, {.dtype = dtype, .shape = std::move(shape), .number = number});
}

Value full_like(Value like, double number) {
  return constant(like.graph(), number, like.dtype(), like.shape());
}

Value iota(Graph& graph, int64_t count) {
  return build(graph, {.op = Op::Iota, .dtype = DType::Int64, .shape = {count}});
}

Value positions(Graph& graph, const Shape& shape, int axis) {
  const Shape line = with_extent(Shape(shape.size(), 1), axis, shape[axis]);
  return broadcast(reshape(iota(graph, shape[axis]), line), shape);
}

Value elementwise(Op op, const std::vector<Operand>& operands) {
  Shape shape;
  Value typed;  // the last tensor: for Where, that is a branch and not the condition
  for (const Operand& operand : operands) {
    if (operand.value) {
      typed = operand.value;
      shape = broadcast_shapes(shape, typed.shape());
    }
  }
  expect(static_cast<bool>(typed), "elementwise arithmetic needs a tensor");
  const bool compares = op == Op::Less || op == Op::LessEqual || op == Op::Equal;
  Node node{.op = op, .dtype = compares ? DType::Bool : typed.dtype(), .shape = shape};
  for (const Operand& operand : operands) {
    const Value value =
        operand.value ? operand.value : constant(typed.graph(), operand.number, typed.dtype());
    node.operands.push_back(broadcast(value, shape).id());
  }
  return build(typed.graph(), std::move(node));
}

Value where(Value condition, Operand yes, Operand no) {
  return elementwise(Op::Where, {condition, yes, no});
}

Value cast(Value x, DType dtype) {
  if (x.op() == Op::Constant) {
    return constant(x.graph(), x.node().number, dtype, x.shape());
  }
  return build(x.graph(),
               {.op = Op::Cast, .operands = {x.id()}, .dtype = dtype, .shape = x.shape()});
}

Value check_index(Value index, int64_t extent) {
  return derive(Op::CheckIndex, {index}, index.shape(), {extent});
}

Value make_complex(Value real, Value imaginary) {
  const Shape shape = broadcast_shapes(real.shape(), imaginary.shape());
  const DType dtype = real.dtype() == DType::Float32 ? DType::Complex64 : DType::Complex128;
  return build(real.graph(),
               {.op = Op::Complex,
                .operands = {broadcast(real, shape).id(), broadcast(imaginary, shape).id()},
                .dtype = dtype,
                .shape = shape});
}

Value real_part(Value x) { return is_complex(x.dtype()) ? part(Op::Real, x) : x; }
Value imaginary_part(Value x) {
  return is_complex(x.dtype()) ? part(Op::Imag, x) : full_like(x, 0);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  const size_t lead = result.size() - shorter.size();
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& extent = result[lead + i];
    if (extent != shorter[i] && extent != 1 && shorter[i] != 1) {
      throw Unsupported("shapes do not broadcast");
    }
    extent = extent == 1 ? shorter[i] : extent;
  }
  return result;
}

Value broadcast(Value x, const Shape& shape) {
  if (broadcast_shapes(x.shape(), shape) != shape) {
    throw Unsupported("a value does not broadcast to its destination");
  }
  Shape aligned = x.shape();
  aligned.insert(aligned.begin(), shape.size() - aligned.size(), 1);
  return derive(Op::Broadcast, {reshape(x, aligned)}, shape);
}

Value reshape(Value x, Shape shape) { return derive(Op::Reshape, {x}, std::move(shape)); }

Value unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value permute(Value x, const Ints& order) {
  Shape shape;
  for (const int64_t axis : order) {
    shape.push_back(x.shape().at(axis));
  }
  return derive(Op::Permute, {x}, shape, order);
}

Value unpermute(Value x, const Ints& order) {
  Ints inverse(order.size());
  for (int i = 0; i < count_of(order); ++i) {
    inverse[order[i]] = i;
  }
  return permute(x, inverse);
}

Value transpose(Value x, int a, int b) {
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.at(a), order.at(b));
  return permute(x, order);
}

Value transpose(Value x) { return transpose(x, x.rank() - 2, x.rank() - 1); }

bool is_transposition(Value x) {
  return x.op() == Op::Permute && transpose(x).id() == x.operand(0).id();
}

Value slice(Value x, int axis, int64_t start, int64_t count, int64_t step) {
  return derive(Op::Slice, {x}, with_extent(x.shape(), axis, count),
                {axis, start, count == 1 ? 1 : step});
}

Value prefix(Value x, int axis, int64_t count) {
  return derive(Op::Prefix, {x}, with_extent(x.shape(), axis, count), {axis});
}

Value unprefix(Value x, int axis, int64_t extent) {
  return derive(Op::Unprefix, {x}, with_extent(x.shape(), axis, extent), {axis});
}

Value concat(const Values& parts, int axis) {
  Values filled;
  int64_t extent = 0;
  for (const Value& part : parts) {
    if (part.elements() > 0) {
      filled.push_back(part);
      extent += part.size(axis);
    }
  }
  if (filled.empty()) {
    return parts.at(0);
  }
  return derive(Op::Concat, filled, with_extent(filled[0].shape(), axis, extent), {axis});
}

Value pad(Value x, int axis, int64_t before, int64_t after, Operand fill) {
  const Value number = fill.value ? fill.value : constant(x.graph(), fill.number, x.dtype());
  const auto border = [&](int64_t extent) {
    return broadcast(number, with_extent(x.shape(), axis, extent));
  };
  return concat({border(before), x, border(after)}, axis);
}

Value replace_slice(Value base, Value part, int axis, int64_t start, int64_t step) {
  const int64_t count = part.size(axis);
  if (step < 0) {
    const Value ascending = slice(part, axis, count - 1, count, -1);
    return replace_slice(base, ascending, axis, start + (count - 1) * step, -step);
  }
  const int64_t span = (count - 1) * step + 1;
  if (step > 1) {
    // Interleave the part with blanks, then keep the base where the blanks are.
    Graph& graph = base.graph();
    const Shape stretched = with_extent(part.shape(), axis, count * step);
    const Value spaced = reshape(pad(unsqueeze(part, axis + 1), axis + 1, 0, step - 1), stretched);
    const Value old = slice(base, axis, start, span);
    const Value phase =
        elementwise(Op::Mod, {positions(graph, old.shape(), axis), static_cast<double>(step)});
    part = where(equal(phase, 0), slice(spaced, axis, 0, span), old);
  }
  const int64_t end = start + span;
  return concat({slice(base, axis, 0, start), part, slice(base, axis, end, base.size(axis) - end)},
                axis);
}

Value window(Value x, int axis, int64_t size, int64_t step, int64_t dilation) {
  Shape shape = with_extent(x.shape(), axis, (x.size(axis) - dilation * (size - 1) - 1) / step + 1);
  shape.insert(shape.begin() + axis, size);
  return derive(Op::Window, {x}, shape, {axis, step, dilation});
}

Value sum(Value x, const Ints& axes) { return reduce(Op::Sum, x, axes); }
Value max(Value x, const Ints& axes) { return reduce(Op::Max, x, axes); }

Value gather(Value table, Value index, int axis) {
  return derive(Op::Gather, {table, index}, index.shape(), {axis});
}

Value scatter(Value values, Value index, int axis, int64_t extent, Combine combine) {
  return derive(Op::Scatter, {values, index}, with_extent(values.shape(), axis, extent),
                {axis, static_cast<int64_t>(combine)});
}

Value update(Value history, Value stored, Combine combine) {
  return derive(Op::Update, {history, stored}, history.shape(), {static_cast<int64_t>(combine)});
}

Value matmul(Value a, Value b) {
  if (!is_float(a.dtype())) {
    throw Unsupported("matrix products of integers are not fused");
  }
  return derive(Op::Matmul, {a, b}, with_extent(a.shape(), a.rank() - 1, b.size(-1)));
}

}  // namespace loopfuse
