#include "passes/split_rows.h"

#include <algorithm>
#include <optional>

#include "ir/error.h"

namespace loopfuse {
namespace {

/// Follows one axis of one node to every node that it is tied to.
class AxisTracer {
 public:
  AxisTracer(const Loop& loop, int64_t rows)
      : graph_(loop.graph),
        rows_(rows),
        axes_(graph_.size(), kNoRowAxis),
        users_(graph_.size()),
        twins_(graph_.size()),
        is_term_(terms_of_totals(loop)),
        adds_rows_(graph_.size()) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (node.op == Op::Custom) {
        const CustomParts parts(node);
        tie(id, node.operands[0]);
        tie(id, parts.cotangents[node.attributes[2]]);
        for (size_t i = 0; i < parts.inputs.size(); ++i) {
          tie(parts.inputs[i], parts.gradients[i]);
        }
        for (size_t i = 0; i < parts.input_tangents.size(); ++i) {
          tie(parts.inputs[i], parts.input_tangents[i]);
        }
        if (parts.tangent >= 0) {
          tie(id, parts.tangent);
        }
      } else if (node.op == Op::State || node.op == Op::Final) {
        const Carry& carry = loop.carries[node.attributes[0]];
        tie(id, carry.initial);
        tie(id, carry.next);
        tie(id, carry.state);
      } else {
        for (int i = 0; i < count_of(node.operands); ++i) {
          users_[node.operands[i]].emplace_back(id, i);
        }
      }
    }
  }

  std::optional<std::vector<int>> trace(const std::vector<Id>& seeds, int axis) && {
    for (const Id seed : seeds) {
      assign(seed, axis);
    }
    while (consistent_ && !pending_.empty()) {
      const Id id = pending_.back();
      pending_.pop_back();
      const Node& node = graph_[id];
      const RowRule& rule = info(node.op).rows;
      if (node.kind() == OpKind::Leaf) {
        assign(id, rule.axis_of_result({node, 0, node.shape, axes_[id], rows_}));
      }
      for (const Id twin : twins_[id]) {
        assign(twin, axes_[id]);
      }
      for (const auto& [user, position] : users_[id]) {
        const Node& result = graph_[user];
        const int axis = info(result.op).rows->axis_of_result(question(result, position, id));
        if (axis == kMixesRows && may_add_rows(user)) {
          add_rows(user, position);
        } else {
          assign(user, axis);
        }
      }
      for (int i = 0; node.op != Op::Custom && i < count_of(node.operands); ++i) {
        assign(node.operands[i], rule.axis_of_operand(question(node, i, id)));
      }
    }
    return consistent_ && totals_hold() ? std::optional(std::move(axes_)) : std::nullopt;
  }

 private:
  /// A Total adds up the rows anyway, so each may give its own share of a term that sums them.
  [[nodiscard]] bool may_add_rows(Id id) const {
    const Node& node = graph_[id];
    const bool is_sum = node.op == Op::Matmul || node.op == Op::Sum ||
                        (node.op == Op::Scatter && combine_of(node) == Combine::Add);
    return is_term_[id] && is_sum;
  }

  void add_rows(Id id, int position) {
    const Node& node = graph_[id];
    adds_rows_[id] = true;
    if (node.op == Op::Matmul) {
      assign(node.operands[1 - position], node.rank() - 2 + position);
    } else if (node.op == Op::Scatter) {
      assign(node.operands[1 - position], node.axis());
    }
  }

  /// Whether no Total counts a term once for each row. One that counts flags may.
  [[nodiscard]] bool totals_hold() const {
    for (Id id = 0; id < graph_.size(); ++id) {
      const auto holds = [&](Id term) {
        const Node& node = graph_[term];
        const bool is_flag = node.op == Op::Cast && graph_[node.operands[0]].dtype == DType::Bool;
        return adds_rows_[term] == (axes_[id] == kNoRowAxis) || (is_flag && node.rank() == 0);
      };
      if (graph_[id].op == Op::Total && !std::ranges::all_of(graph_[id].operands, holds)) {
        return false;
      }
    }
    return true;
  }

  void tie(Id a, Id b) {
    twins_[a].push_back(b);
    twins_[b].push_back(a);
  }

  void assign(Id id, int axis) {
    if (axis == kNoRowAxis || axes_[id] == axis) {
      return;
    }
    if (axis == kMixesRows || axes_[id] != kNoRowAxis) {
      consistent_ = false;
      return;
    }
    axes_[id] = axis;
    pending_.push_back(id);
  }

  /// About an operand of `node`, given the row axis of `known`.
  [[nodiscard]] RowQuestion question(const Node& node, int position, Id known) const {
    return {node, position, graph_[node.operands[position]].shape, axes_[known], rows_};
  }

  const Graph& graph_;
  int64_t rows_;
  std::vector<int> axes_;
  std::vector<std::vector<std::pair<Id, int>>> users_;
  std::vector<std::vector<Id>> twins_;
  NodeSet is_term_;
  NodeSet adds_rows_;
  std::vector<Id> pending_;
  bool consistent_ = true;
};

/// Equal constants are one node, though one use may be a batch and another a matrix of the same
/// shape. This gives each use its own, told apart by a serial number.
Loop separate_constants(const Loop& loop) {
  int64_t serial = 0;
  const auto separate = [&](Graph& graph, Id& id) {
    if (graph[id].op == Op::Constant) {
      Node copy = graph[id];
      copy.attributes = {++serial};
      id = graph.add(std::move(copy));
    }
  };
  Loop result = rewrite(loop, [&](Graph& graph, Node& node, Id) {
    for (Id& operand : node.operands) {
      separate(graph, operand);
    }
    return Value();
  });
  for (Carry& carry : result.carries) {
    separate(result.graph, carry.next);
  }
  return result;
}

/// Roughly, in elements of arithmetic.
int64_t work_of(const Graph& graph, const Node& node) {
  constexpr int64_t kTermsPerElement = 4;  // of a product, which runs from registers
  if (node.op == Op::Matmul) {
    return node.elements() * graph[node.operands[0]].shape.back() / kTermsPerElement;
  }
  return node.kind() == OpKind::Leaf || node.kind() == OpKind::View ? 0 : node.elements();
}

/// Per-step values without a row axis are repeated in every row. That must be cheap, and they
/// must need no gradient, which would be a sum over rows at every step. Nor may they come from a
/// host call, which only the calling thread can make.
bool worth_splitting(const Loop& loop, const std::vector<int>& axes, int64_t rows,
                     const NodeSet& active) {
  constexpr int64_t kNarrowestRow = 2;  // a single number per row would waste every vector
  int64_t widest_row = 0;
  int64_t widest_repeated = 0;
  int64_t work_of_row = 0;
  int64_t repeated_work = 0;
  const NodeSet is_term = terms_of_totals(loop);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    if (node.level == Level::Step && axes[id] != kNoRowAxis) {
      widest_row = std::max(widest_row, node.elements() / rows);
      work_of_row += work_of(loop.graph, node) / rows;
    } else if (node.level == Level::Step && !is_term[id]) {
      if (active[id]) {
        return false;
      }
      widest_repeated = std::max(widest_repeated, node.elements());
      repeated_work += work_of(loop.graph, node);
    }
  }
  // As in a Jacobian, whose directions would each compute the values again.
  constexpr int64_t kSlightWork = 64;
  if (repeated_work > std::max(2 * work_of_row / 3, kSlightWork * kVectorElements)) {
    return false;
  }
  const bool repeats_gradient = std::ranges::any_of(loop.outputs, [&](const Port& port) {
    return axes[port.node] == kNoRowAxis && active[port.node] &&
           loop.graph[port.node].op != Op::Total;
  });
  return !has_host_calls_per_step(loop) && widest_row >= kNarrowestRow &&
         widest_repeated <= widest_row && !repeats_gradient;
}

Loop one_row(Loop loop, const std::vector<int>& axes, int64_t rows) {
  for (auto* ports : {&loop.inputs, &loop.outputs}) {
    for (Port& port : *ports) {
      port.row_axis = axes[port.node];
      port.level = port.row_axis == kNoRowAxis ? port.level : std::max(port.level, Level::Row);
    }
  }
  return rewrite(loop, [&](Graph&, Node& node, Id id) {
    if (axes[id] != kNoRowAxis) {
      node.shape[axes[id]] /= rows;
      const bool has_own_level = node.op == Op::Input || node.op == Op::Total;
      node.level = has_own_level ? std::max(node.level, Level::Row) : node.level;
    }
    if (node.op == Op::Constant) {
      node.attributes.clear();
    }
    return Value();
  });
}

/// The value whose axes are tried: the largest state, or failing that the largest output.
Id choose_seed(const Loop& loop) {
  std::vector<Id> candidates;
  std::ranges::transform(loop.carries, std::back_inserter(candidates), &Carry::state);
  if (candidates.empty()) {
    std::ranges::transform(loop.outputs, std::back_inserter(candidates), &Port::node);
  }
  return std::ranges::max(candidates, {}, [&](Id id) { return loop.graph[id].elements(); });
}

std::vector<Id> nodes_of(const Loop& loop, const std::vector<int>& inputs) {
  std::vector<Id> nodes;
  nodes.reserve(inputs.size());
  for (const int input : inputs) {
    nodes.push_back(loop.inputs.at(input).node);
  }
  return nodes;
}

}  // namespace

RowSplit split_rows(const Loop& loop, const PortSet& wanted) {
  const Loop separate = separate_constants(loop);
  const NodeSet active = influenced_by(separate, wanted);
  const Id seed = choose_seed(separate);
  const Shape& shape = separate.graph[seed].shape;
  // The last axis is left for vectors, unless products can supply another.
  bool has_product = false;
  for (Id id = 0; id < loop.graph.size(); ++id) {
    has_product = has_product || loop.graph[id].op == Op::Matmul;
  }
  const auto try_axis = [&](int axis, int64_t rows) -> std::optional<RowSplit> {
    if (level_of(loop.graph.extents(), {rows}) == Level::Step) {
      return std::nullopt;
    }
    const auto axes = rows > 1 ? AxisTracer(separate, rows).trace({seed}, axis) : std::nullopt;
    if (axes && worth_splitting(separate, *axes, rows, active)) {
      return RowSplit{one_row(separate, *axes, rows), rows};
    }
    return std::nullopt;
  };
  for (int axis = 0; axis < count_of(shape) - (has_product ? 0 : 1); ++axis) {
    if (const auto split = try_axis(axis, shape[axis])) {
      return *split;
    }
  }
  if (has_product || shape.empty()) {
    return {loop, 1};
  }
  // Failing that, a long last axis gives rows that are still wide enough for vectors: at least
  // four rows, of a width that divides the usual sizes.
  for (const int64_t width : {256, 200, 160, 128, 125, 100, 96, 64}) {
    if (shape.back() % width != 0 || shape.back() < 4 * width) {
      continue;
    }
    if (const auto split = try_axis(count_of(shape) - 1, shape.back() / width)) {
      return *split;
    }
  }
  return {loop, 1};
}

bool keeps_apart(const Loop& function, const std::vector<int>& inputs, int axis) {
  const Loop separate = separate_constants(function);
  const std::vector<Id> seeds = nodes_of(separate, inputs);
  const int64_t rows = separate.graph[seeds.at(0)].shape.at(axis);
  const auto axes = AxisTracer(separate, rows).trace(seeds, axis);
  return axes && std::ranges::all_of(separate.outputs, [&](const Port& port) {
           return (*axes)[port.node] == axis || (*axes)[port.node] == kNoRowAxis;
         });
}

Loop split_first_axis(const Loop& loop, const std::vector<int>& inputs) {
  const Loop separate = separate_constants(loop);
  const std::vector<Id> seeds = nodes_of(separate, inputs);
  const int64_t rows = separate.graph[seeds.at(0)].shape.at(0);
  const auto axes = AxisTracer(separate, rows).trace(seeds, 0);
  if (has_host_calls_per_step(loop)) {
    throw Unsupported("an operation that PyTorch runs takes all rows of the batch at once");
  }
  if (!axes) {
    throw Unsupported("the rows of the batch are not independent");
  }
  return one_row(separate, *axes, rows);
}

}  // namespace loopfuse
