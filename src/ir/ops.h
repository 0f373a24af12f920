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
  Cotangent,  // call, output: stands for a gradient or a tangent inside a custom rule
  Constant,
  Iota,
  InUse,  // which lanes have a row of their own; see passes/across_rows.h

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
  PowerOfTwo,  // the largest that the operand's magnitude reaches; zero for a denormal number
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
  TangentOf,  // its first operand, but with the tangent of its second, which is equal
  Complex,    // these three exist only during lowering
  Real,
  Imag,

  Reshape,
  Permute,  // the order of axes
  Broadcast,
  Slice,   // axis, start, step (which may be negative)
  Prefix,  // axis: its leading part, whose size only a run knows
  Window,  // axis, step, dilation: turns one axis into (window size, window count)

  Concat,    // axis
  Sum,       // reduces the axes that the result has shrunk to one
  Max,       // likewise
  Unwindow,  // as Window: adds overlapping windows back together
  Unprefix,  // axis: its operand, followed by zeros
  Gather,    // axis; operands are (table, index)
  Scatter,   // axis, Combine; operands are (values, index); starts from the identity
  Update,    // Combine; operands are (history, what to add, or a Scatter to assign)
  Matmul,    // of matrices, or of equally long batches of them
  Total,     // the level summed from: adds its operands up over steps or rows

  // The operands and results of these are batches of matrices.
  Order,       // lf::Ordering, whether descending: the first positions of each row, once sorted
  Cholesky,    // reads and gives a lower triangle
  Lu,          // whether a singular matrix is a fault: both factors, then a row with their order
  Substitute,  // whether it reads the upper triangle; operands are (matrix, right-hand sides)
  LuSolve,     // whether transposed; operands are (matrix, its Lu, right-hand sides)
  // These three take the place of a long Scatter on a GPU; see passes/gather_scatters.h.
  Merge,     // a length: sorted runs of distinct keys of that length become runs of twice that
  Search,    // operands are (sorted keys, queries): how many keys are below each query
  Segments,  // Combine; operands are (rows, their order, where each row of the result starts)

  /// A result of a call that the front end runs, or of that call's backward. See HostParts.
  Host,

  /// A value with a backward of its own: inputs, outputs, position among the outputs, Validity.
  /// Operands are the value, the inputs, one Cotangent per output, and one gradient per input.
  /// A forward rule of its own may follow: one Cotangent per input, and the value's tangent.
  Custom,
};

/// A Routine is a function in src/kernels/routines.h. Structured ops become stores or products.
enum class OpKind : uint8_t { Leaf, Elementwise, View, Structured, Routine };

/// How a value meets what is already in its place.
enum class Combine : uint8_t { Assign, Add, Max, Multiply };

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

/// How the result's tangent follows from the operands'; see autodiff/forward.cpp.
enum class Tangent : uint8_t {
  None,        // the op has no derivative
  ByElement,   // its Jacobian is diagonal, so `vjp` serves in both directions
  Linear,      // the op itself, applied to the tangents
  OfSecond,    // that of the second operand
  Product,     // it is linear in each operand alone
  Transposed,  // the transpose of `vjp`, which is always right but may be roundabout
};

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
  Required<Tangent> jvp;
  std::string_view spelling = {};  // in generated code, for elementwise ops and routines
};

const OpInfo& info(Op op);

}  // namespace loopfuse
