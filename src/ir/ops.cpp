// The op table. Derivatives are more IR, so they serve every target. Where a derivative is a
// matter of convention (ties, zeros, NaN), it is PyTorch's.

#include "ir/ops.h"

#include <numbers>

#include "ir/checks.h"
#include "ir/error.h"
#include "ir/matrices.h"
#include "ir/row_rules.h"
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

/// For a view and the op that is its transpose.
template <Op Transposed>
Grads transposed_vjp(const Vjp& v) {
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
  return {scatter(v.grad, v.in[1], axis, v.in[0].size(axis), Combine::Add), {}};
}

Grads scatter_vjp(const Vjp& v) { return {gather(v.grad, v.in[1], v.out.node().axis()), {}}; }

Grads broadcast_vjp(const Vjp& v) {
  return {sum(v.grad, shrunk_axes(v.out.shape(), v.in[0].shape()))};
}

Grads matmul_vjp(const Vjp& v) {
  if (v.grad.level() < v.in[1].level()) {  // that of a Total: on the right, it is packed once
    return {transpose(matmul(v.in[1], transpose(v.grad))), matmul(transpose(v.in[0]), v.grad)};
  }
  return {matmul(v.grad, transpose(v.in[1])), matmul(transpose(v.in[0]), v.grad)};
}

/// The gradient is that among symmetric matrices.
Grads cholesky_vjp(const Vjp& v) {
  const Value upper = transpose(v.out);
  const Value product = matmul(upper, v.grad);
  const Value symmetric = where(diagonal_offsets(product) <= 0, product, transpose(product)) * 0.5;
  const Value half = substitute(upper, symmetric, Triangle::Upper);
  return {substitute(upper, transpose(half), Triangle::Upper)};
}

Grads substitute_vjp(const Vjp& v) {
  const auto read = static_cast<Triangle>(v.out.node().attributes[0]);
  const Value sides = substitute(transpose(v.in[0]), v.grad, opposite(read));
  return {triangle(-matmul(sides, transpose(v.out)), read), sides};
}

Grads lu_solve_vjp(const Vjp& v) {
  const bool is_transposed = v.out.node().attributes[0] != 0;
  const Value sides = lu_solve(v.in[0], v.in[1], v.grad, !is_transposed);
  const Value matrix =
      is_transposed ? matmul(v.out, transpose(-sides)) : matmul(-sides, transpose(v.out));
  return {matrix, {}, sides};
}

using enum OpKind;
using enum Recompute;
using enum Tangent;

constexpr std::string_view kSpelledByEmitter;  // its code depends on a dtype or an attribute
constexpr std::string_view kNeverEmitted;

/// The row of an op with no operands.
constexpr OpInfo leaf(Op op, std::string_view name, RowRule rule, Recompute recompute) {
  return {op, name, Leaf, 0, rule, recompute, checks::leaf, kNoDerivative, None};
}

/// The row of an op that computes each element from the operands' elements at the same position.
constexpr OpInfo pointwise(Op op, std::string_view name, int arity, std::string_view spelling,
                           Derivative vjp, Tangent jvp = ByElement) {
  return {op,  name, Elementwise, arity, rows::kKeepsAll, Cheap, checks::elementwise,
          vjp, jvp,  spelling};
}

// clang-format off
constexpr OpInfo kOps[] = {
  leaf(Op::Input, "input", rows::kKeepsAll, Cheap),
  leaf(Op::State, "state", rows::kKeepsAll, Costly),
  leaf(Op::Final, "final", rows::kKeepsAll, Cheap),
  leaf(Op::Cotangent, "cotangent", rows::kKeepsAll, Cheap),
  leaf(Op::Constant, "constant", rows::kKeepsAll, Cheap),
  leaf(Op::Iota, "iota", rows::kMixesAll, Cheap),
  leaf(Op::InUse, "in_use", rows::kMixesAll, Cheap),

  pointwise(Op::Add, "add", 2, "{0} + {1}",
    [](const Vjp& v) -> Grads { return {v.grad, v.grad}; }),
  pointwise(Op::Sub, "sub", 2, "{0} - {1}",
    [](const Vjp& v) -> Grads { return {v.grad, -v.grad}; }),
  pointwise(Op::Mul, "mul", 2, "{0} * {1}",
    [](const Vjp& v) -> Grads { return {v.grad * v.in[1], v.grad * v.in[0]}; }),
  pointwise(Op::Div, "div", 2, "lf::divide({0}, {1})",
    [](const Vjp& v) -> Grads { return {v.grad / v.in[1], -v.grad * (v.out / v.in[1])}; }),
  // The remainder of division towards zero, as in C.
  pointwise(Op::Mod, "mod", 2, "lf::fmod({0}, {1})",
    [](const Vjp& v) -> Grads { return {v.grad, -v.grad * trunc(v.in[0] / v.in[1])}; }),
  pointwise(Op::Pow, "pow", 2, "lf::pow({0}, {1})", pow_vjp),
  pointwise(Op::Atan2, "atan2", 2, "lf::atan2({0}, {1})", atan2_vjp),
  pointwise(Op::Maximum, "maximum", 2, "lf::maximum({0}, {1})",
    [](const Vjp& v) { return contest(v, v.in[0] < v.in[1], v.in[1] < v.in[0]); }),
  pointwise(Op::Minimum, "minimum", 2, "lf::minimum({0}, {1})",
    [](const Vjp& v) { return contest(v, v.in[0] > v.in[1], v.in[1] > v.in[0]); }),
  pointwise(Op::Neg, "neg", 1, "-{0}",
    [](const Vjp& v) -> Grads { return {-v.grad}; }),
  pointwise(Op::Abs, "abs", 1, "lf::abs({0})",
    [](const Vjp& v) -> Grads { return {v.grad * sign(v.in[0])}; }),
  pointwise(Op::Floor, "floor", 1, "lf::floor({0})", flat),
  pointwise(Op::Round, "round", 1, "lf::round({0})", flat),
  pointwise(Op::Sqrt, "sqrt", 1, "lf::sqrt({0})",
    [](const Vjp& v) -> Grads { return {v.grad / (2 * v.out)}; }),
  pointwise(Op::Exp, "exp", 1, "lf::exp({0})",
    [](const Vjp& v) -> Grads { return {v.grad * v.out}; }),
  pointwise(Op::Expm1, "expm1", 1, "lf::expm1({0})",
    [](const Vjp& v) -> Grads { return {v.grad * (v.out + 1)}; }),
  pointwise(Op::Log, "log", 1, "lf::log({0})",
    [](const Vjp& v) -> Grads { return {v.grad / v.in[0]}; }),
  pointwise(Op::Log2, "log2", 1, "lf::log2({0})",
    [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] * std::numbers::ln2)}; }),
  pointwise(Op::Log10, "log10", 1, "lf::log10({0})",
    [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] * std::numbers::ln10)}; }),
  pointwise(Op::Log1p, "log1p", 1, "lf::log1p({0})",
    [](const Vjp& v) -> Grads { return {v.grad / (v.in[0] + 1)}; }),
  // These two are written in terms of the result, so the input need not be saved.
  pointwise(Op::Tanh, "tanh", 1, "lf::tanh({0})",
    [](const Vjp& v) -> Grads { return {v.grad * (1 - v.out * v.out)}; }),
  pointwise(Op::Sigmoid, "sigmoid", 1, "lf::sigmoid({0})",
    [](const Vjp& v) -> Grads { return {v.grad * ((1 - v.out) * v.out)}; }),
  pointwise(Op::Sin, "sin", 1, "lf::sin({0})",
    [](const Vjp& v) -> Grads { return {v.grad * cos(v.in[0])}; }),
  pointwise(Op::Cos, "cos", 1, "lf::cos({0})",
    [](const Vjp& v) -> Grads { return {v.grad * -sin(v.in[0])}; }),
  pointwise(Op::Erf, "erf", 1, "lf::erf({0})",
    [](const Vjp& v) -> Grads { return {v.grad * gaussian(v.in[0])}; }),
  pointwise(Op::Erfc, "erfc", 1, "lf::erfc({0})",
    [](const Vjp& v) -> Grads { return {-v.grad * gaussian(v.in[0])}; }),
  pointwise(Op::PowerOfTwo, "power_of_two", 1, "lf::power_of_two({0})", kNoDerivative),
  pointwise(Op::Less, "less", 2, "V::mask({0} < {1})", kNoDerivative),
  pointwise(Op::LessEqual, "less_equal", 2, "V::mask({0} <= {1})", kNoDerivative),
  pointwise(Op::Equal, "equal", 2, "V::mask({0} == {1})", kNoDerivative),
  pointwise(Op::And, "and", 2, "{0} & {1}", kNoDerivative),
  pointwise(Op::Or, "or", 2, "{0} | {1}", kNoDerivative),
  pointwise(Op::Not, "not", 1, "lf::invert({0})", kNoDerivative),
  pointwise(Op::Where, "where", 3, "lf::select({0}, {1}, {2})",
    [](const Vjp& v) -> Grads {
      return {{}, where(v.in[0], v.grad, 0), where(v.in[0], 0, v.grad)};
    }, Linear),
  // Autodiff passes each of these on only at the steps that take its side.
  pointwise(Op::Branch, "branch", 3, "lf::select({0}, {1}, {2})",
    [](const Vjp& v) -> Grads { return {{}, v.grad, v.grad}; }, Linear),
  pointwise(Op::Cast, "cast", 1, kSpelledByEmitter,
    [](const Vjp& v) -> Grads { return {cast(v.grad, v.in[0].dtype())}; }, Linear),
  pointwise(Op::CheckIndex, "check_index", 1, kSpelledByEmitter, kNoDerivative),
  pointwise(Op::Detach, "detach", 1, "{0}", kNoDerivative),
  // For where PyTorch's forward rule contradicts its reverse one.
  pointwise(Op::TangentOf, "tangent_of", 2, kNeverEmitted,
    [](const Vjp& v) -> Grads { return {v.grad, {}}; }, OfSecond),
  pointwise(Op::Complex, "complex", 2, kNeverEmitted, kNoDerivative),
  pointwise(Op::Real, "real", 1, kNeverEmitted, kNoDerivative),
  pointwise(Op::Imag, "imag", 1, kNeverEmitted, kNoDerivative),

  {.op = Op::Reshape, .name = "reshape", .kind = View, .arity = 1,
   .rows = rows::kReshape, .recompute = Cheap, .check = checks::same_count,
   .vjp = [](const Vjp& v) -> Grads { return {reshape(v.grad, v.in[0].shape())}; }, .jvp = Linear},
  {.op = Op::Permute, .name = "permute", .kind = View, .arity = 1,
   .rows = rows::kPermute, .recompute = Cheap, .check = checks::same_count,
   .vjp = [](const Vjp& v) -> Grads { return {unpermute(v.grad, v.out.node().attributes)}; },
   .jvp = Linear},
  {.op = Op::Broadcast, .name = "broadcast", .kind = View, .arity = 1,
   .rows = rows::kBroadcast, .recompute = Cheap, .check = checks::broadcast, .vjp = broadcast_vjp,
   .jvp = Linear},
  {.op = Op::Slice, .name = "slice", .kind = View, .arity = 1,
   .rows = rows::kMixesItsAxis, .recompute = Cheap, .check = checks::slice, .vjp = slice_vjp,
   .jvp = Linear},
  {.op = Op::Prefix, .name = "prefix", .kind = View, .arity = 1,
   .rows = rows::kMixesItsAxis, .recompute = Cheap, .check = checks::prefix,
   .vjp = transposed_vjp<Op::Unprefix>, .jvp = Linear},
  {.op = Op::Window, .name = "window", .kind = View, .arity = 1,
   .rows = rows::kWindow, .recompute = Cheap, .check = checks::window,
   .vjp = transposed_vjp<Op::Unwindow>, .jvp = Linear},

  {.op = Op::Concat, .name = "concat", .kind = Structured, .arity = kVariadic,
   .rows = rows::kMixesItsAxis, .recompute = Cheap, .check = checks::concat, .vjp = concat_vjp,
   .jvp = Linear},
  {.op = Op::Sum, .name = "sum", .kind = Structured, .arity = 1,
   .rows = rows::kReduction, .recompute = Costly, .check = checks::reduction,
   .vjp = [](const Vjp& v) -> Grads { return {broadcast(v.grad, v.in[0].shape())}; },
   .jvp = Linear},
  {.op = Op::Max, .name = "max", .kind = Structured, .arity = 1,
   .rows = rows::kReduction, .recompute = Costly, .check = checks::reduction, .vjp = max_vjp,
   .jvp = Transposed},
  {.op = Op::Unwindow, .name = "unwindow", .kind = Structured, .arity = 1,
   .rows = rows::kUnwindow, .recompute = Cheap, .check = checks::unwindow,
   .vjp = transposed_vjp<Op::Window>, .jvp = Linear},
  {.op = Op::Unprefix, .name = "unprefix", .kind = Structured, .arity = 1,
   .rows = rows::kMixesItsAxis, .recompute = Cheap, .check = checks::prefix,
   .vjp = transposed_vjp<Op::Prefix>, .jvp = Linear},
  {.op = Op::Gather, .name = "gather", .kind = Structured, .arity = 2,
   .rows = rows::kGather, .recompute = Cheap, .check = checks::indexing, .vjp = gather_vjp,
   .jvp = Linear},
  {.op = Op::Scatter, .name = "scatter", .kind = Structured, .arity = 2,
   .rows = rows::kMixesItsAxis, .recompute = Costly, .check = checks::indexing,
   .vjp = scatter_vjp, .jvp = Linear},
  // No step reads an entry before it is stored, so that part of the gradient need not be cleared.
  {.op = Op::Update, .name = "update", .kind = Structured, .arity = 2,
   .rows = rows::kKeepsAll, .recompute = Cheap, .check = checks::update,
   .vjp = [](const Vjp& v) -> Grads { return {v.grad, v.grad}; }, .jvp = Linear},
  {.op = Op::Matmul, .name = "matmul", .kind = Structured, .arity = 2,
   .rows = rows::kMatmul, .recompute = Costly, .check = checks::matmul, .vjp = matmul_vjp,
   .jvp = Product},
  {.op = Op::Total, .name = "total", .kind = Structured, .arity = kVariadic,
   .rows = rows::kKeepsAll, .recompute = Cheap, .check = checks::total,
   .vjp = [](const Vjp& v) { return Grads(v.in.size(), v.grad); }, .jvp = Linear},

  {.op = Op::Order, .name = "order", .kind = Routine, .arity = 1,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::order, .vjp = kNoDerivative,
   .jvp = None, .spelling = "lf::order"},
  {.op = Op::Cholesky, .name = "cholesky", .kind = Routine, .arity = 1,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::factors, .vjp = cholesky_vjp,
   .jvp = Transposed, .spelling = "lf::cholesky"},
  {.op = Op::Lu, .name = "lu", .kind = Routine, .arity = 1,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::factors, .vjp = kNoDerivative,
   .jvp = None, .spelling = "lf::lu"},
  {.op = Op::Substitute, .name = "substitute", .kind = Routine, .arity = 2,
   .rows = rows::kSolve, .recompute = Costly, .check = checks::solve, .vjp = substitute_vjp,
   .jvp = Transposed, .spelling = "lf::substitute"},
  {.op = Op::LuSolve, .name = "lu_solve", .kind = Routine, .arity = 3,
   .rows = rows::kSolve, .recompute = Costly, .check = checks::solve, .vjp = lu_solve_vjp,
   .jvp = Transposed, .spelling = "lf::lu_solve"},
  {.op = Op::Merge, .name = "merge", .kind = Routine, .arity = 1,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::keyed, .vjp = kNoDerivative,
   .jvp = None, .spelling = "lf::merge"},
  {.op = Op::Search, .name = "search", .kind = Routine, .arity = 2,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::keyed, .vjp = kNoDerivative,
   .jvp = None, .spelling = "lf::search"},
  {.op = Op::Segments, .name = "segments", .kind = Routine, .arity = 3,
   .rows = rows::kEachMatrix, .recompute = Costly, .check = checks::keyed, .vjp = kNoDerivative,
   .jvp = None, .spelling = "lf::segments"},

  // Lowering wraps it in a Custom, whose gradients are more host calls.
  {.op = Op::Host, .name = "host", .kind = Structured, .arity = kVariadic,
   .rows = rows::kMixesAll, .recompute = Costly, .check = checks::host, .vjp = kNoDerivative,
   .jvp = None},
  // Its derivative is among its operands, which autodiff and `split_rows` take apart.
  {.op = Op::Custom, .name = "custom", .kind = Structured, .arity = kVariadic,
   .rows = rows::kKeepsAll, .recompute = Cheap, .check = checks::custom, .vjp = kNoDerivative,
   .jvp = None},
};
// clang-format on
static_assert(follows_enum(kOps, &OpInfo::op, Op::Custom));

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

}  // namespace loopfuse
