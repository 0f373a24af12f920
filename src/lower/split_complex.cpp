#include "lower/split_complex.h"

#include <algorithm>

#include "ir/error.h"
#include "lower/composites.h"

namespace loopfuse {
namespace {

struct Parts {
  Value real;
  Value imaginary;
};

Value join(Parts z) { return concat({unsqueeze(z.real, 0), unsqueeze(z.imaginary, 0)}, 0); }

/// Looks through `join`, so that most pairs are never in memory together.
Parts split(Value pair) {
  if (pair.op() == Op::Concat) {
    return {squeeze(pair.operand(0), 0), squeeze(pair.operand(1), 0)};
  }
  return {squeeze(slice(pair, 0, 0, 1), 0), squeeze(slice(pair, 0, 1, 1), 0)};
}

Parts multiply(Parts a, Parts b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/// Smith's method: it divides by the larger part first, so that no square overflows.
Parts divide(Parts a, Parts b) {
  const Value real_leads = abs(b.real) >= abs(b.imaginary);
  const auto leading = [&](Parts z) { return where(real_leads, z.real, z.imaginary); };
  const auto trailing = [&](Parts z) { return where(real_leads, z.imaginary, z.real); };
  const Value ratio = trailing(b) / where(equal(leading(b), 0), 1, leading(b));
  const Value scale = 1 / (leading(b) + trailing(b) * ratio);
  const Value turned = (trailing(a) - leading(a) * ratio) * scale;
  return {(leading(a) + trailing(a) * ratio) * scale, where(real_leads, turned, -turned)};
}

/// A real matrix that was only cast takes two products, not four.
Parts multiply_matrices(Parts a, Parts b) {
  if (is_number(a.imaginary, 0)) {
    return {matmul(a.real, b.real), matmul(a.real, b.imaginary)};
  }
  if (is_number(b.imaginary, 0)) {
    return {matmul(a.real, b.real), matmul(a.imaginary, b.real)};
  }
  return {matmul(a.real, b.real) - matmul(a.imaginary, b.imaginary),
          matmul(a.real, b.imaginary) + matmul(a.imaginary, b.real)};
}

Value convert(Value x, bool is_pair, DType dtype) {
  const Parts z = is_pair ? split(x) : Parts{x, full_like(x, 0)};
  if (dtype == DType::Bool) {
    return cast(z.real, dtype) | cast(z.imaginary, dtype);
  }
  const Value real = cast(z.real, real_type(dtype));
  return is_complex(dtype) ? join({real, cast(z.imaginary, real_type(dtype))}) : real;
}

/// For an op that treats both parts alike. `is_pair` has a flag for each operand.
Value on_each_part(Graph& graph, const Node& node, const std::vector<bool>& is_pair) {
  const auto on_part = [&](Value Parts::* part) {
    Node copy = node;
    copy.dtype = real_type(node.dtype);
    for (size_t i = 0; i < is_pair.size(); ++i) {
      if (is_pair[i]) {
        copy.operands[i] = (split({graph, node.operands[i]}).*part).id();
      }
    }
    return build(graph, std::move(copy));
  };
  const Value real = on_part(&Parts::real);
  return join({real, on_part(&Parts::imaginary)});
}

Value without_complex(Graph& graph, Node node, const std::vector<bool>& is_pair) {
  const auto operand = [&](int position) { return Value(graph, node.operands[position]); };
  switch (node.op) {
    case Op::Input:
    case Op::State:
    case Op::Final:
    case Op::Cotangent:
    case Op::Host:
    case Op::Custom:
      node.shape = is_complex(node.dtype) ? joined({2}, node.shape) : node.shape;
      node.dtype = real_type(node.dtype);
      return build(graph, std::move(node));
    case Op::Constant: {
      const Value real = constant(graph, node.number, real_type(node.dtype), node.shape);
      return join({real, full_like(real, 0)});
    }
    case Op::Complex:
      return join({operand(0), operand(1)});
    case Op::Real:
      return split(operand(0)).real;
    case Op::Imag:
      return split(operand(0)).imaginary;
    case Op::Cast:
      return convert(operand(0), is_pair[0], node.dtype);
    case Op::Mul:
      return join(multiply(split(operand(0)), split(operand(1))));
    case Op::Div:
      return join(divide(split(operand(0)), split(operand(1))));
    case Op::Matmul:
      return join(multiply_matrices(split(operand(0)), split(operand(1))));
    default:
      constexpr Op kLinear[] = {Op::Add,    Op::Sub,     Op::Neg,      Op::Where,
                                Op::Branch, Op::Detach,  Op::Concat,   Op::Sum,
                                Op::Gather, Op::Scatter, Op::Unprefix, Op::Update};
      expect(node.kind() == OpKind::View || std::ranges::count(kLinear, node.op) > 0,
             "a rule applied a real function to complex values");
      return on_each_part(graph, node, is_pair);
  }
}

}  // namespace

Loop split_complex(const Loop& loop) {
  return rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    std::vector<bool> is_pair;
    for (const Id operand : loop.graph[id].operands) {
      is_pair.push_back(is_complex(loop.graph[operand].dtype));
    }
    const bool is_real = !is_complex(node.dtype) && std::ranges::count(is_pair, true) == 0;
    return is_real ? Value() : without_complex(graph, node, is_pair);
  });
}

}  // namespace loopfuse
