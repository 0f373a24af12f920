#include "events/branches.h"

#include <algorithm>
#include <map>

#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

/// Whether it picks the larger or smaller of two values, as relu and clamp do, and so cannot jump.
bool is_corner(Value x) {
  if (x.op() != Op::Where) {
    return x.op() == Op::Abs || x.op() == Op::Maximum || x.op() == Op::Minimum;
  }
  const Value test = x.operand(0);
  return (test.op() == Op::Less || test.op() == Op::LessEqual) &&
         std::ranges::is_permutation(test.node().operands, std::span(x.node().operands).subspan(1));
}

Value with_operands(Value x, const Values& operands) {
  Node node = x.node();
  std::ranges::transform(operands, node.operands.begin(), &Value::id);
  return build(x.graph(), std::move(node));
}

class Freezer {
 public:
  explicit Freezer(Model& model) : model_(model), graph_(model.loop.graph) {
    NodeSet is_moving(graph_.size());
    for (const int state : model.moving_states()) {
      is_moving[model.states[state]] = true;
    }
    moves_ = downstream_of(graph_, [&](Id id) { return static_cast<bool>(is_moving[id]); });
  }

  /// The same value, written in terms of branches. A branch is used a little past its border, so
  /// corners stay as they are where they may keep a root or logarithm within its domain.
  Value frozen(Value x, bool keeps_corners = false) {
    if (!moves_[x.id()] || x.op() == Op::Input) {
      return x;
    }
    Value& result = done_[{x.id(), keeps_corners}];
    if (result) {
      return result;
    }
    if (keeps_corners && is_corner(x)) {
      Values operands = frozen_operands(x, true, x.op() == Op::Where ? 1 : 0);
      if (x.op() == Op::Where) {
        operands[0] = with_operands(x.operand(0), frozen_operands(x.operand(0), true));
      }
      return result = with_operands(x, operands);
    }
    const bool has_domain = x.op() == Op::Sqrt || x.op() == Op::Pow || x.op() == Op::Log ||
                            x.op() == Op::Log2 || x.op() == Op::Log10;
    return result = freeze(x, frozen_operands(x, keeps_corners || has_domain));
  }

 private:
  Values frozen_operands(Value x, bool keeps_corners, int first = 0) {
    Values operands(x.node().operands.size());
    for (int i = first; i < count_of(operands); ++i) {
      operands[i] = frozen(x.operand(i), keeps_corners);
    }
    return operands;
  }

  Value freeze(Value x, const Values& in) {
    graph_.set_origin(x.node().origin);
    switch (x.op()) {
      case Op::Less:
      case Op::LessEqual:
        return add_inequality(x, in[0] - in[1]);
      case Op::Abs:
        return where(add_inequality(x.operand(0) < 0, in[0]), -in[0], in[0]);
      case Op::Minimum:
        return where(add_inequality(x.operand(0) < x.operand(1), in[0] - in[1]), in[0], in[1]);
      case Op::Maximum:
        return where(add_inequality(x.operand(0) < x.operand(1), in[0] - in[1]), in[1], in[0]);
      case Op::Floor:
      case Op::Round: {
        const Value whole = add_branch(x);
        const Value low = x.op() == Op::Floor ? whole : whole - 0.5;
        add_border(low - in[0]);
        add_border(in[0] - (low + 1));
        return whole;
      }
      case Op::Mod: {
        const Value turns = add_branch(trunc(x.operand(0) / x.operand(1)));
        add_border(where(turns > 0, turns, turns - 1) - in[0] / in[1]);
        add_border(in[0] / in[1] - where(turns < 0, turns, turns + 1));
        return in[0] - in[1] * turns;
      }
      default:
        return with_operands(x, in);
    }
  }

  /// `test` holds where `difference` is negative.
  Value add_inequality(Value test, Value difference) {
    const Value holds = add_branch(cast(test, DType::Float64)) > 0;
    add_border(where(holds, difference, -difference));
    return holds;
  }

  Value add_branch(Value value) {
    model_.branches.push_back(value.id());
    return model_.add_state("branch");
  }

  /// A branch is right while `excess` is not positive, but a condition must be negative to rise.
  /// The margin also ends the changes of a state that decays to the border, before it underflows.
  void add_border(Value excess) {
    constexpr double kMargin = 1e-100;
    model_.add_switch(excess - kMargin);
    ++model_.borders;
  }

  Model& model_;
  Graph& graph_;
  NodeSet moves_;
  std::map<std::pair<Id, bool>, Value> done_;
};

/// A state that runs into a border stops a rounding error past it, and so never equals it.
void refuse_equality(const Model& model, int state) {
  Ids outputs = model.rates;
  outputs.insert(outputs.end(), model.conditions.begin(), model.conditions.end());
  const NodeSet needed = needed_nodes(model.function(outputs));
  for (Id id = 0; id < model.loop.graph.size(); ++id) {
    const Node& node = model.loop.graph[id];
    if (needed[id] && node.op == Op::Equal &&
        std::ranges::count(node.operands, model.states[state]) == 1) {
      throw Unsupported(text("line {}: `{}` changes continuously, so compare it by < or >, not ==",
                             node.origin.line, model.loop.graph[model.states[state]].origin.name));
    }
  }
}

}  // namespace

Model freeze_branches(Model model) {
  Freezer freezer(model);
  // Freezing appends to both lists, and what it appends needs no freezing.
  const Ids rates = model.rates;
  const Ids conditions = model.conditions;
  for (int i = 0; i < count_of(rates); ++i) {
    model.rates[i] = freezer.frozen(model.loop.value(rates[i])).id();
    if (model.rates[i] != rates[i]) {
      refuse_equality(model, i);
    }
  }
  for (int i = 0; i < count_of(conditions); ++i) {
    model.conditions[i] = freezer.frozen(model.loop.value(conditions[i])).id();
  }
  return model;
}

}  // namespace loopfuse::events
