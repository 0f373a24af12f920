#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ir/table.h"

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

class Graph;
class Value;
struct Node;
struct Vjp;
using Grads = std::vector<Value>;

inline constexpr int kVariadic = -1;

inline constexpr int kNoRowAxis = -1;  // the value is the same in every row
inline constexpr int kMixesRows = -2;  // the op combines values from different rows

/// One operand of a node, and the axis along which the operand or the result has its rows.
struct RowQuestion {
  const Node& node;
  int position;  // among the operands
  const std::vector<int64_t>& operand_shape;
  int axis;
  int64_t rows;
};

/// How rows pass through an op. Each answer is an axis, kNoRowAxis or kMixesRows.
struct RowRule {
  Required<int (*)(const RowQuestion&)> axis_of_result;
  Required<int (*)(const RowQuestion&)> axis_of_operand;
};

/// Whether backward may compute a value again. A costly one comes from the tape.
enum class Recompute : uint8_t { Cheap, Costly };

/// The operands' gradients, given the result's.
using Derivative = Grads (*)(const Vjp&);
inline constexpr Derivative kNoDerivative = nullptr;

/// Whether a node's operands fit its result and its attributes.
using Check = bool (*)(const Graph&, const Node&);

struct OpInfo {
  Op op;
  std::string_view name;
  Required<OpKind> kind;
  Required<int> arity;
  Required<RowRule> rows;
  Required<Recompute> recompute;
  Required<Check> check;
  Required<Derivative> vjp;
  std::string_view spelling = {};  // in generated code, for elementwise ops
};

const OpInfo& info(Op op);

}  // namespace loopfuse
