// The op table. Derivatives are more IR, so they serve every target. Where a derivative is a
// matter of convention (ties, zeros, NaN), it is PyTorch's.

#include "ir/ops.h"

#include <array>
#include <numbers>

#include "ir/error.h"
#include "ir/value.h"

namespace loopfuse {
namespace {

Ints shrunk_axes(const Shape& larger, const Shape& smaller) {
  Ints axes;
  for (int axis = 0; axis < count_of(larger); ++axis) {
    if (larger[axis] != smaller[axis]) {
      axes.push_back(axis);
    }
  }
  return axes;
}

Grads flat(const Vjp& v) { return {full_like(v.grad, 0)}; }

Grads pow_vjp(const Vjp& v) {
  const Value base = v.in[0];
  const Value exponent = v.in[1];
  return {where(equal(exponent, 0), 0, v.grad * (exponent * pow(base, exponent - 1))),
          v.grad * where(equal(base, 0) & (exponent >= 0), 0, v.out * log(base))};
}

Grads atan2_vjp(const Vjp& v) {
  const Value radius = v.in[0] * v.in[0] + v.in[1] * v.in[1];
  const Value scaled = v.grad * where(equal(radius, 0), 0, 1 / radius);
  return {scaled * v.in[1], -scaled * v.in[0]};
}

/// The winner takes the gradient; a tie splits it.
Grads contest(const Vjp& v, Value first_loses, Value second_loses) {
  const Value share = where(equal(v.in[0], v.in[1]), v.grad * 0.5, v.grad);
  return {where(first_loses, 0, share), where(second_loses, 0, share)};
}

Value gaussian(Value x) { return 2 * std::numbers::inv_sqrtpi * exp(-(x * x)); }

Grads slice_vjp(const Vjp& v) {
  const Node& node = v.out.node();
  return {replace_slice(full_like(v.in[0], 0), v.grad, node.axis(), node.attributes[1],
                        node.attributes[2])};
}

/// Window and Unwindow are each other's transpose.
template <Op Transposed>
Grads window_vjp(const Vjp& v) {
  return {build(v.grad.graph(), {.op = Transposed,
                                 .operands = {v.grad.id()},
                                 .dtype = v.grad.dtype(),
                                 .shape = v.in[0].shape(),
                                 .attributes = v.out.node().attributes})};
}

Grads concat_vjp(const Vjp& v) {
  const int axis = v.out.node().axis();
  Grads grads;
  int64_t start = 0;
  for (const Value& part : v.in) {
    grads.push_back(slice(v.grad, axis, start, part.size(axis)));
    start += part.size(axis);
  }
  return grads;
}

Grads max_vjp(const Vjp& v) {
  const Value winners = cast(equal(v.in[0], v.out), v.out.dtype());
  return {v.grad / sum(winners, shrunk_axes(v.in[0].shape(), v.out.shape())) * winners};
}

Grads gather_vjp(const Vjp& v) {
  const int axis = v.out.node().axis();
  return {scatter(v.grad, v.in[1], axis, v.in[0].size(axis), /*add=*/true), {}};
}

constexpr OpKind kLeaf = OpKind::Leaf;
constexpr OpKind kView = OpKind::View;
constexpr OpKind kStructured = OpKind::Structured;

// clang-format off
constexpr auto kOps = std::to_array<OpInfo>({
  {.op = Op::Input, .name = "input", .kind = kLeaf, .arity = 0},
  {.op = Op::State, .name = "state", .kind = kLeaf, .arity = 0},
  {.op = Op::Final, .name = "final", .kind = kLeaf, .arity = 0},
  {.op = Op::Cotangent, .name = "cotangent", .kind = kLeaf, .arity = 0},
  {.op = Op::Constant, .name = "constant", .kind = kLeaf, .arity = 0},
  {.op = Op::Iota, .name = "iota", .kind = kLeaf, .arity = 0},

  {.op = Op::Add, .name = "add", .arity = 2, .spelling = "{0} + {1}",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad, v.grad}; }},
  {.op = Op::Sub, .name = "sub", .arity = 2, .spelling = "{0} - {1}",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad, -v.grad}; }},
  {.op = Op::Mul, .name = "mul", .arity = 2, .spelling = "{0} * {1}",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * v.in[1], v.grad * v.in[0]}; }},
  {.op = Op::Div, .name = "div", .arity = 2, .spelling = "lf::divide({0}, {1})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / v.in[1], -v.grad * (v.out / v.in[1])}; }},
  // The remainder of division towards zero, as in C.
  {.op = Op::Mod, .name = "mod", .arity = 2, .spelling = "lf::fmod({0}, {1})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad, -v.grad * trunc(v.in[0] / v.in[1])}; }},
  {.op = Op::Pow, .name = "pow", .arity = 2, .spelling = "lf::pow({0}, {1})", .vjp = pow_vjp},
  {.op = Op::Atan2, .name = "atan2", .arity = 2, .spelling = "lf::atan2({0}, {1})",
   .vjp = atan2_vjp},
  {.op = Op::Maximum, .name = "maximum", .arity = 2, .spelling = "lf::maximum({0}, {1})",
   .vjp = [](const Vjp& v) { return contest(v, v.in[0] < v.in[1], v.in[1] < v.in[0]); }},
  {.op = Op::Minimum, .name = "minimum", .arity = 2, .spelling = "lf::minimum({0}, {1})",
   .vjp = [](const Vjp& v) { return contest(v, v.in[0] > v.in[1], v.in[1] > v.in[0]); }},
  {.op = Op::Neg, .name = "neg", .spelling = "-{0}",
   .vjp = [](const Vjp& v) -> Grads { return {-v.grad}; }},
  {.op = Op::Abs, .name = "abs", .spelling = "lf::abs({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * sign(v.in[0])}; }},
  {.op = Op::Floor, .name = "floor", .spelling = "lf::floor({0})", .vjp = flat},
  {.op = Op::Round, .name = "round", .spelling = "lf::round({0})", .vjp = flat},
  {.op = Op::Sqrt, .name = "sqrt", .spelling = "lf::sqrt({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / (2 * v.out)}; }},
  {.op = Op::Exp, .name = "exp", .spelling = "lf::exp({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * v.out}; }},
  {.op = Op::Expm1, .name = "expm1", .spelling = "lf::expm1({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * (v.out + 1)}; }},
  {.op = Op::Log, .name = "log", .spelling = "lf::log({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / v.in[0]}; }},
  {.op = Op::Log2, .name = "log2", .spelling = "lf::log2({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] * std::numbers::ln2)}; }},
  {.op = Op::Log10, .name = "log10", .spelling = "lf::log10({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] * std::numbers::ln10)}; }},
  {.op = Op::Log1p, .name = "log1p", .spelling = "lf::log1p({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] + 1)}; }},
  // These two are written in terms of the result, so the input need not be saved.
  {.op = Op::Tanh, .name = "tanh", .spelling = "lf::tanh({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * (1 - v.out * v.out)}; }},
  {.op = Op::Sigmoid, .name = "sigmoid", .spelling = "lf::sigmoid({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * ((1 - v.out) * v.out)}; }},
  {.op = Op::Sin, .name = "sin", .spelling = "lf::sin({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * cos(v.in[0])}; }},
  {.op = Op::Cos, .name = "cos", .spelling = "lf::cos({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * -sin(v.in[0])}; }},
  {.op = Op::Erf, .name = "erf", .spelling = "lf::erf({0})",
   .vjp = [](const Vjp& v) -> Grads { return {v.grad * gaussian(v.in[0])}; }},
  {.op = Op::Erfc, .name = "erfc", .spelling = "lf::erfc({0})",
   .vjp = [](const Vjp& v) -> Grads { return {-v.grad * gaussian(v.in[0])}; }},
  {.op = Op::Less, .name = "less", .arity = 2, .spelling = "V::mask({0} < {1})"},
  {.op = Op::LessEqual, .name = "less_equal", .arity = 2, .spelling = "V::mask({0} <= {1})"},
  {.op = Op::Equal, .name = "equal", .arity = 2, .spelling = "V::mask({0} == {1})"},
  {.op = Op::And, .name = "and", .arity = 2, .spelling = "{0} & {1}"},
  {.op = Op::Or, .name = "or", .arity = 2, .spelling = "{0} | {1}"},
  {.op = Op::Not, .name = "not", .spelling = "lf::invert({0})"},
  {.op = Op::Where, .name = "where", .arity = 3, .spelling = "lf::select({0}, {1}, {2})",
   .vjp = [](const Vjp& v) -> Grads {
     return {{}, where(v.in[0], v.grad, 0), where(v.in[0], 0, v.grad)};
   }},
  // Autodiff passes each of these on only at the steps that take its side.
  {.op = Op::Branch, .name = "branch", .arity = 3, .spelling = "lf::select({0}, {1}, {2})",
   .vjp = [](const Vjp& v) -> Grads { return {{}, v.grad, v.grad}; }},
  {.op = Op::Cast, .name = "cast",
   .vjp = [](const Vjp& v) -> Grads { return {cast(v.grad, v.in[0].dtype())}; }},
  {.op = Op::CheckIndex, .name = "check_index"},
  {.op = Op::Detach, .name = "detach", .spelling = "{0}"},

  {.op = Op::Reshape, .name = "reshape", .kind = kView,
   .vjp = [](const Vjp& v) -> Grads { return {reshape(v.grad, v.in[0].shape())}; }},
  {.op = Op::Permute, .name = "permute", .kind = kView,
   .vjp = [](const Vjp& v) -> Grads { return {unpermute(v.grad, v.out.node().attributes)}; }},
  {.op = Op::Broadcast, .name = "broadcast", .kind = kView,
   .vjp = [](const Vjp& v) -> Grads {
     return {sum(v.grad, shrunk_axes(v.out.shape(), v.in[0].shape()))};
   }},
  {.op = Op::Slice, .name = "slice", .kind = kView, .vjp = slice_vjp},
  {.op = Op::Window, .name = "window", .kind = kView, .vjp = window_vjp<Op::Unwindow>},

  {.op = Op::Concat, .name = "concat", .kind = kStructured, .arity = kVariadic, .vjp = concat_vjp},
  {.op = Op::Sum, .name = "sum", .kind = kStructured,
   .vjp = [](const Vjp& v) -> Grads { return {broadcast(v.grad, v.in[0].shape())}; }},
  {.op = Op::Max, .name = "max", .kind = kStructured, .vjp = max_vjp},
  {.op = Op::Unwindow, .name = "unwindow", .kind = kStructured, .vjp = window_vjp<Op::Window>},
  {.op = Op::Gather, .name = "gather", .kind = kStructured, .arity = 2, .vjp = gather_vjp},
  {.op = Op::Scatter, .name = "scatter", .kind = kStructured, .arity = 2,
   .vjp = [](const Vjp& v) -> Grads { return {gather(v.grad, v.in[1], v.out.node().axis()), {}}; }},
  {.op = Op::Matmul, .name = "matmul", .kind = kStructured, .arity = 2,
   .vjp = [](const Vjp& v) -> Grads {
     return {matmul(v.grad, transpose(v.in[1])), matmul(transpose(v.in[0]), v.grad)};
   }},
  {.op = Op::Total, .name = "total", .kind = kStructured, .arity = kVariadic},
  {.op = Op::Custom, .name = "custom", .kind = kStructured, .arity = kVariadic},
});
// clang-format on

constexpr bool rows_follow_the_enum() {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (static_cast<size_t>(kOps[i].op) != i) {
      return false;
    }
  }
  return kOps.back().op == Op::Custom;
}
static_assert(rows_follow_the_enum());

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

}  // namespace loopfuse
