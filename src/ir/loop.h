#pragma once

#include <functional>
#include <limits>
#include <span>
#include <string>

#include "ir/value.h"

namespace loopfuse {

/// An array that enters or leaves a loop. At level Step it has a leading time axis.
struct Port {
  Id node = -1;
  Level level = Level::Shared;
  int row_axis = -1;  // the axis of the node that is dealt out among rows, if any
};

struct Carry {
  Id state = -1;
  Id initial = -1;
  Id next = -1;
};

/// One step, and how it connects to the steps around it. The graph describes a single batch row;
/// neither the number of rows nor the number of steps is part of it.
struct Loop {
  Graph graph;
  std::vector<Port> inputs;
  std::vector<Carry> carries;
  std::vector<Port> outputs;
  bool runs_backwards = false;  // through its ports' time axes, as the gradient of a loop does

  Value add_input(DType dtype, Shape shape, Level level, int row_axis = -1);
  /// Returns the state. The caller sets `next` once the step is built.
  Value add_carry(Value initial);
  Value final_value(int carry);
  Value value(Id id) { return {graph, id}; }
};

/// In the place of a Cotangent's call: the backward is one of our rules, and not the user's.
inline constexpr int64_t kOfOwnRule = -2;

/// For which derivatives the backward of a Custom node agrees with PyTorch's.
enum class Validity : uint8_t {
  AnyOrder,
  FirstOrder,     // it cannot itself be differentiated
  PlainBackward,  // under any transform, PyTorch turns to another formula
};

/// The parts of a Custom node.
struct CustomParts {
  explicit CustomParts(const Node& node);

  Validity validity;
  std::span<const Id> inputs;
  std::span<const Id> cotangents;
  std::span<const Id> gradients;
  std::span<const Id> input_tangents;  // placeholders; none without a forward rule
  Id tangent = -1;
};

/// The operands that computing the node's value reads.
inline std::span<const Id> value_operands(const Node& node) {
  return node.op == Op::Custom ? std::span(node.operands).first(1) : std::span(node.operands);
}

/// The attributes of a Host node. Its numbers are positions in the recording. Nodes that differ
/// only in `result` are the results of one call.
struct HostParts {
  static constexpr size_t kHeader = 3;  // attributes before those for each operand

  explicit HostParts(const Node& node);
  [[nodiscard]] bool is_backward() const { return !gradients.empty(); }

  int call;
  int result;                          // the tensor that it is, or is the gradient of
  std::span<const int64_t> arguments;  // the tensors that its first operands are
  std::span<const int64_t> gradients;  // the tensors that the rest are the gradients of
};

using NodeSet = std::vector<bool>;

/// What the outputs and carries depend on, and every input.
NodeSet live_nodes(const Loop& loop);

bool has_host_calls_per_step(const Loop& loop);

/// A *history* is a carry that steps update in place, and whose entries never change once they can
/// be read. This lists the versions that one step has of it, and none for any other carry.
std::vector<Id> versions_of(const Graph& graph, const Carry& carry);

/// Every version of every history.
NodeSet history_nodes(const Loop& loop);

/// What an Update stores, then the nodes that this only reorders. The last one places the entries.
std::vector<Id> stored_by(const Graph& graph, const Node& update);

/// The histories that start from an input and end in an output: that output's position, by the
/// input's. Backward is given their last versions in the place of those inputs, and tapes no read.
std::map<int, int> returned_histories(const Loop& loop);

/// Each use of each node by a live one. -1 stands for a use by a port or a carry.
using Users = std::vector<std::vector<Id>>;
Users users_of(const Loop& loop, const NodeSet& live);

/// The nodes for which `is_source` holds, and all that use them within one step.
NodeSet downstream_of(const Graph& graph, const std::function<bool(Id)>& is_source);

/// Given a node whose operands already refer to the new graph, and its old id, builds its
/// replacement. An empty result keeps the node.
using RewriteRule = std::function<Value(Graph&, Node&, Id)>;

/// Copies the live part of a loop through `rule`.
Loop rewrite(const Loop& loop, const RewriteRule& rule);
Loop remove_dead_nodes(const Loop& loop);

/// The terms that only Totals use.
NodeSet terms_of_totals(const Loop& loop);

/// Builds nodes again, with other values in the place of some that they depend on.
class Substitution {
 public:
  explicit Substitution(Graph& graph) : graph_(&graph) {}

  /// Make all replacements before the first use.
  void replace(Id id, Value value);
  [[nodiscard]] bool replaces(Id id) const { return values_.contains(id); }
  Value operator()(Id id);

 private:
  Graph* graph_;
  Id first_ = std::numeric_limits<Id>::max();  // no earlier node can change
  std::map<Id, Value> values_;
};

std::string print(const Loop& loop);

/// Throws InternalError, naming `stage`, unless the loop is well formed.
void verify(const Loop& loop, std::string_view stage);

}  // namespace loopfuse
