#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace loopfuse {

/// The primitives. Each comment lists the op's attributes; ops.cpp holds its row of the table.
enum class Op : uint8_t {
  Input,      // position among the loop's inputs
  State,      // carry: its value as a step begins
  Final,      // carry: its value after the last step
  Cotangent,  // call, output: stands for a gradient inside a custom backward
  Constant,
  Iota,

  Add,
  Sub,
  Mul,
  Div,
  Mod,
  Pow,
  Atan2,
  Maximum,
  Minimum,
  Neg,
  Abs,
  Floor,
  Round,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log2,
  Log10,
  Log1p,
  Tanh,
  Sigmoid,
  Sin,
  Cos,
  Erf,
  Erfc,
  Less,
  LessEqual,
  Equal,
  And,
  Or,
  Not,
  Where,
  Branch,  // a Where with one condition for all elements: the other side gets no gradient at all
  Cast,
  CheckIndex,  // extent: reports an index outside it
  Detach,

  Reshape,
  Permute,  // the order of axes
  Broadcast,
  Slice,   // axis, start, step (which may be negative)
  Window,  // axis, step, dilation: turns one axis into (window size, window count)

  Concat,    // axis
  Sum,       // reduces the axes that the result has shrunk to one
  Max,       // likewise
  Unwindow,  // as Window: adds overlapping windows back together
  Gather,    // axis; operands are (table, index)
  Scatter,   // axis, whether to add; operands are (values, index); starts from zeros
  Matmul,    // of matrices, or of equally long batches of them
  Total,     // the level summed from: adds its operands up over steps or rows

  /// A result of a custom autograd.Function: inputs, outputs, position among the outputs.
  /// Operands are the value, the inputs, one Cotangent per output, and one gradient per input.
  Custom,
};

enum class OpKind : uint8_t { Leaf, Elementwise, View, Structured };

class Value;
struct Vjp;
using Grads = std::vector<Value>;

inline constexpr int kVariadic = -1;

struct OpInfo {
  Op op;
  std::string_view name;
  OpKind kind = OpKind::Elementwise;
  int arity = 1;
  std::string_view spelling = {};  // in generated code, for elementwise ops
  Grads (*vjp)(const Vjp&) = nullptr;
};

const OpInfo& info(Op op);

}  // namespace loopfuse
