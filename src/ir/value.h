#pragma once

#include "ir/graph.h"

namespace loopfuse {

/// A node and its graph, so that building IR reads like tensor code. An empty Value stands for
/// an absent argument or a gradient that is structurally zero.
class Value {
 public:
  Value() = default;
  Value(Graph& graph, Id id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] Id id() const { return id_; }
  [[nodiscard]] const Node& node() const { return (*graph_)[id_]; }
  [[nodiscard]] Op op() const { return node().op; }
  [[nodiscard]] DType dtype() const { return node().dtype; }
  [[nodiscard]] Level level() const { return node().level; }
  [[nodiscard]] const Shape& shape() const { return node().shape; }
  [[nodiscard]] int rank() const { return node().rank(); }
  [[nodiscard]] int64_t elements() const { return node().elements(); }
  /// A negative axis counts from the end.
  [[nodiscard]] int64_t size(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  [[nodiscard]] Value operand(int position) const {
    return {*graph_, node().operands.at(position)};
  }

 private:
  Graph* graph_ = nullptr;
  Id id_ = -1;
};

using Values = std::vector<Value>;

/// What a derivative rule is given.
struct Vjp {
  Values in;
  Value out;
  Value grad;
};

/// Adds a node, after folding what is trivially equal to something simpler.
Value build(Graph& graph, Node node);

/// As `build`, for a node of the first operand's type.
Value derive(Op op, const Values& operands, Shape shape, Ints attributes = {});

Value constant(Graph& graph, double number, DType dtype, Shape shape = {});
Value full_like(Value like, double number);
Value iota(Graph& graph, int64_t count);
/// Each element's position along `axis`.
Value positions(Graph& graph, const Shape& shape, int axis);

/// An operand of elementwise arithmetic. A number takes the type of the tensor beside it.
struct Operand {
  Operand(Value tensor) : value(tensor) {}    // NOLINT(*-explicit-*)
  Operand(double scalar) : number(scalar) {}  // NOLINT(*-explicit-*)
  Value value;
  double number = 0;
};

/// Broadcasts the operands, which must already share a type.
Value elementwise(Op op, const std::vector<Operand>& operands);
Value where(Value condition, Operand yes, Operand no);
Value cast(Value x, DType dtype);
Value check_index(Value index, int64_t extent);
Value make_complex(Value real, Value imaginary);
Value real_part(Value x);
Value imaginary_part(Value x);

inline Value operator+(Operand a, Operand b) { return elementwise(Op::Add, {a, b}); }
inline Value operator-(Operand a, Operand b) { return elementwise(Op::Sub, {a, b}); }
inline Value operator*(Operand a, Operand b) { return elementwise(Op::Mul, {a, b}); }
inline Value operator/(Operand a, Operand b) { return elementwise(Op::Div, {a, b}); }
inline Value operator<(Operand a, Operand b) { return elementwise(Op::Less, {a, b}); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator<=(Operand a, Operand b) { return elementwise(Op::LessEqual, {a, b}); }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value operator&(Value a, Value b) { return elementwise(Op::And, {a, b}); }
inline Value operator|(Value a, Value b) { return elementwise(Op::Or, {a, b}); }
inline Value operator~(Value x) { return elementwise(Op::Not, {x}); }
inline Value operator-(Value x) { return elementwise(Op::Neg, {x}); }
inline Value equal(Operand a, Operand b) { return elementwise(Op::Equal, {a, b}); }
inline Value maximum(Operand a, Operand b) { return elementwise(Op::Maximum, {a, b}); }
inline Value minimum(Operand a, Operand b) { return elementwise(Op::Minimum, {a, b}); }
inline Value pow(Operand a, Operand b) { return elementwise(Op::Pow, {a, b}); }
inline Value abs(Value x) { return elementwise(Op::Abs, {x}); }
inline Value floor(Value x) { return elementwise(Op::Floor, {x}); }
inline Value sqrt(Value x) { return elementwise(Op::Sqrt, {x}); }
inline Value exp(Value x) { return elementwise(Op::Exp, {x}); }
inline Value expm1(Value x) { return elementwise(Op::Expm1, {x}); }
inline Value log(Value x) { return elementwise(Op::Log, {x}); }
inline Value log1p(Value x) { return elementwise(Op::Log1p, {x}); }
inline Value tanh(Value x) { return elementwise(Op::Tanh, {x}); }
inline Value sigmoid(Value x) { return elementwise(Op::Sigmoid, {x}); }
inline Value sin(Value x) { return elementwise(Op::Sin, {x}); }
inline Value cos(Value x) { return elementwise(Op::Cos, {x}); }
inline Value detach(Value x) { return elementwise(Op::Detach, {x}); }
inline Value with_tangent_of(Value x, Value equal) {
  return elementwise(Op::TangentOf, {x, equal});
}
/// Either may be absent.
inline Value plus(Value a, Value b) { return a && b ? a + b : (a ? a : b); }
inline Value is_nan(Value x) { return ~equal(x, x); }
inline Value sign(Value x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); }
inline Value trunc(Value x) { return where(x < 0, -floor(-x), floor(x)); }

Shape broadcast_shapes(const Shape& a, const Shape& b);
Value broadcast(Value x, const Shape& shape);
Value reshape(Value x, Shape shape);
Value unsqueeze(Value x, int axis);
Value permute(Value x, const Ints& order);
/// Undoes `permute(x, order)`.
Value unpermute(Value x, const Ints& order);
Value transpose(Value x, int a, int b);
/// Swaps the last two axes.
Value transpose(Value x);
/// Whether it is its operand with the last two axes swapped.
bool is_transposition(Value x);
Value slice(Value x, int axis, int64_t start, int64_t count, int64_t step = 1);
Value prefix(Value x, int axis, int64_t count);
Value unprefix(Value x, int axis, int64_t extent);
Value concat(const Values& parts, int axis);
Value pad(Value x, int axis, int64_t before, int64_t after, Operand fill = 0);
/// `base`, with `part` in the place of `slice(base, axis, start, part.size(axis), step)`.
Value replace_slice(Value base, Value part, int axis, int64_t start, int64_t step);
Value window(Value x, int axis, int64_t size, int64_t step, int64_t dilation);

/// Reductions keep their axes, with extent one.
Value sum(Value x, const Ints& axes);
Value max(Value x, const Ints& axes);
Value gather(Value table, Value index, int axis);
Value scatter(Value values, Value index, int axis, int64_t extent, Combine combine);
inline Combine combine_of(const Node& scatter) {
  return static_cast<Combine>(scatter.attributes[1]);
}
Value update(Value history, Value stored, Combine combine);
Value matmul(Value a, Value b);

}  // namespace loopfuse
