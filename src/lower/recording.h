#pragma once

#include <complex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/type.h"

namespace loopfuse {

/// A position in `Recording::tensors`.
struct TensorId {
  int index = -1;
};

/// A Python or C++ number that only a run knows, as the position of the input that holds it.
struct NumberId {
  int index = -1;
};

using Number = std::variant<int64_t, double>;
using Numbers = std::vector<Number>;

/// An ATen argument. Devices, layouts and memory formats arrive as nothing; dtypes as their names.
struct Argument {
  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, TensorId,
               NumberId, std::vector<Argument>>
      value;
};

struct RecordedTensor {
  std::string dtype;  // PyTorch's name, such as "float32"
  Shape shape;
  std::string name = {};   // the user's variable, if it has one
  int root = -1;           // the tensor whose memory it views, or itself
  bool is_weight = false;  // a step with weights of other shapes deserves a kernel of its own
};

/// One ATen call, with every argument of its schema, defaults included.
///
/// An in-place call (`aten::add_`, or one with an `out` argument) has no results of its own: from
/// then on its target, and every view of the same memory, holds the new value.
///
/// A custom autograd.Function is the calls of its forward; `loopfuse::cotangents`, whose results
/// stand for the gradients of its outputs; the calls of its backward; and `loopfuse::custom`, with
/// the tensor lists `outputs`, `cotangents`, `inputs` and `gradients` (one per input), whose
/// results are the outputs as the rest of the step sees them. Under forward mode it also has
/// `input_tangents`, which are more such placeholders, and `tangents` (one per output). With the
/// flag `is_differentiable`, those rules were recorded with gradients on, and read any output
/// through `loopfuse::output`.
struct Call {
  std::string op;  // without overload, such as "aten::addmm"
  std::vector<std::pair<std::string, Argument>> arguments;
  std::vector<int> results;
  bool grad_enabled = true;
  int line = 0;
  int target = -1;          // the tensor that it edits in place
  bool is_movable = false;  // whether the front end can run it for all steps at once
  /// Whether it can run it at each step, on copies of its tensors, with the same outcome.
  bool can_be_hosted = false;
};

enum class Role : uint8_t {
  Invariant,
  Sequence,  // read per step; the recorded tensor is one step of it
  Carry,
};

struct RecordedInput {
  int tensor = -1;
  Role role = Role::Invariant;
  int next = -1;          // for a carry, the tensor that the next step starts from
  bool detached = false;  // it never has a gradient, so it may be edited with gradients off
};

/// A size that only a run knows. Its witness stands for it in shapes and in integer arguments, and
/// divides no other integer of the recording; see ir/extents.h.
///
/// `loopfuse::prefix(self, dim, size)` takes so many leading entries, of which there must be
/// enough, and `loopfuse::unprefix` follows its operand with zeros up to that size. A *history* is
/// a carry that is only read, by that call or by `index_select`, and written by
/// `loopfuse::store(self, dim, index, source)` at entries that no step has read yet.
///
/// A *selection* is the extent of the entries that a mask picks along an axis. They are taken by
/// `loopfuse::select(self, dim, mask, size)`, and put back by
/// `loopfuse::place(self, dim, mask, source)`.
struct RecordedExtent {
  int64_t witness = 0;
  int tensor = -1;  // the int64 input that holds it, unless it is a selection
  bool is_selection = false;
  int64_t exceeded = 0;  // the witness of an earlier extent, if it is always longer than that
  int64_t excess = 0;    // by so much
};

/// One step of a loop, as a front end saw it. `next` and `outputs` mean a tensor's value at the
/// end of the step. Distinct inputs do not alias.
struct Recording {
  std::vector<RecordedTensor> tensors;
  std::vector<Call> calls;
  std::vector<RecordedInput> inputs;
  std::vector<int> outputs;  // written per step
  /// PyTorch 2.14 changed the gradients of `clamp`, `fmin` and `fmax` where their operands tie.
  bool splits_ties = false;
  /// Whether the front end can run calls outside the kernel. It then gives every
  /// `is_movable`, and only calls that a result depends on.
  bool may_split = false;
  std::vector<RecordedExtent> extents = {};
};

/// Where the calls of a step run, as positions in its recording.
struct StepSplit {
  std::vector<int> ahead;   // in the front end, for all steps, before the kernel
  std::vector<int> on;      // in the kernel
  std::vector<int> behind;  // in the front end, for all steps, after the kernel
  std::vector<int> hosted;  // those of `on` that the kernel asks the front end to run
  // Those of the kernel.
  std::vector<RecordedInput> inputs;
  std::vector<int> outputs;
};

}  // namespace loopfuse
