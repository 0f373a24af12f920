#include "autodiff/reach.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse {
namespace {

// Past this, a condition is computed once and stands for itself, so that none grows without bound.
constexpr size_t kMostTerms = 16;

/// The scalar that a branch's condition repeats.
Value flag_of(Value branch) {
  Value flag = branch.operand(0);
  while (flag.node().kind() == OpKind::View) {
    flag = flag.operand(0);
  }
  expect(flag.elements() == 1, "a branch has a condition for each element");
  return reshape(flag, {});
}

/// Whether the condition holds at any step or row.
Value holds_anywhere(Graph& graph, const Condition& condition, Level from, Level to) {
  const Value term = cast(condition.evaluate(graph), DType::Float32);
  return build(graph, {.op = Op::Total,
                       .operands = {term.id()},
                       .attributes = {static_cast<int64_t>(from)},
                       .level = to}) > 0;
}

}  // namespace

Condition Condition::when(Value flag, bool holds) const {
  Condition result;
  for (Term term : terms_) {
    if (!term.contains({flag.id(), !holds})) {
      term.emplace(flag.id(), holds);
      result.add(term);
    }
  }
  return result;
}

Condition& Condition::operator|=(const Condition& other) {
  for (const Term& term : other.terms_) {
    add(term);
  }
  return *this;
}

void Condition::add(const Term& term) {
  const auto implies = [](const Term& a, const Term& b) { return std::ranges::includes(a, b); };
  if (std::ranges::any_of(terms_, [&](const Term& known) { return implies(term, known); })) {
    return;
  }
  // The two sides of a branch join again: (a and b) or (a and not b) is a.
  for (const auto& [flag, holds] : term) {
    Term common = term;
    common.erase({flag, holds});
    Term opposite = common;
    opposite.emplace(flag, !holds);
    if (terms_.contains(opposite)) {
      add(common);
      return;
    }
  }
  std::erase_if(terms_, [&](const Term& known) { return implies(known, term); });
  terms_.insert(term);
}

Value Condition::evaluate(Graph& graph) const {
  Value any;
  for (const Term& term : terms_) {
    Value all;
    for (const auto& [id, holds] : term) {
      const Value part = holds ? Value(graph, id) : ~Value(graph, id);
      all = all ? all & part : part;
    }
    all = all ? all : constant(graph, 1, DType::Bool);
    any = any ? any | all : all;
  }
  return any ? any : constant(graph, 0, DType::Bool);
}

Reach::Reach(const Loop& forward, const NodeSet& active, std::vector<Condition> outputs,
             Loop& backward)
    : forward_(forward),
      active_(active),
      outputs_(std::move(outputs)),
      has_final_(forward.carries.size()) {
  for (int i = 0; i < count_of(outputs_); ++i) {
    const Node& node = forward.graph[forward.outputs[i].node];
    if (node.op == Op::Final && outputs_[i].is_always()) {
      has_final_[node.attributes[0]] = true;
    }
    may_skip_all_ = may_skip_all_ || (outputs_[i].size() > 0 && !outputs_[i].is_always());
  }
  for (Id id = 0; id < forward.graph.size(); ++id) {
    may_skip_all_ = may_skip_all_ || (active[id] && forward.graph[id].op == Op::Branch);
  }
  // By induction from the last step: assume that carries are steady, and drop those that are not.
  is_steady_ = has_final_;
  std::vector<bool> assumed;
  do {
    assumed = is_steady_;
    Loop trial = backward;
    propagate(trial);
    for (int i = 0; i < count_of(forward.carries); ++i) {
      is_steady_[i] = is_steady_[i] && nodes_[forward.carries[i].state].is_always();
    }
  } while (assumed != is_steady_);
  // A next value that is always reached anyway may as well get a zero from the last step.
  for (int i = 0; i < count_of(forward.carries); ++i) {
    const Carry& carry = forward.carries[i];
    is_steady_[i] =
        is_steady_[i] || (nodes_[carry.state].is_always() && nodes_[carry.next].is_always());
  }
  propagate(backward);
}

Condition Reach::of_operand(Loop& backward, Id id, int position) const {
  if (forward_.graph[id].op != Op::Branch) {
    return nodes_[id];
  }
  return nodes_[id].when(flag_of(backward.value(id)), position == 1);
}

void Reach::propagate(Loop& backward) {
  const int carries = count_of(forward_.carries);
  nodes_.assign(forward_.graph.size(), {});
  nexts_.assign(carries, {});
  initials_.assign(carries, {});
  for (int i = 0; i < count_of(outputs_); ++i) {
    const Port& port = forward_.outputs[i];
    const Node& node = forward_.graph[port.node];
    if (node.op == Op::Total) {
      for (const Id term : node.operands) {
        send(backward, term, outputs_[i], Level::Step);
      }
    } else if (node.op != Op::Final) {
      send(backward, port.node, outputs_[i], port.level);
    }
  }
  std::vector<int> flags(carries, -1);  // the backward carry that holds each one's condition
  for (int i = 0; i < carries; ++i) {
    const Carry& carry = forward_.carries[i];
    if (is_steady_[i]) {
      nexts_[i] = Condition::always();
    } else if (active_[carry.state] || (active_[carry.next] && has_final_[i])) {
      flags[i] = count_of(backward.carries);
      const Value at_end = constant(backward.graph, has_final_[i] ? 1 : 0, DType::Bool);
      nexts_[i] = Condition::of(backward.add_carry(at_end));
    }
    send(backward, carry.next, nexts_[i], Level::Step);
  }
  visit_level(backward, Level::Step);
  for (int i = 0; i < carries; ++i) {
    const Condition& state = nodes_[forward_.carries[i].state];
    initials_[i] = state;
    if (flags[i] >= 0) {
      backward.carries[flags[i]].next = state.evaluate(backward.graph).id();
      initials_[i] = state.is_always() ? state : Condition::of(backward.final_value(flags[i]));
    }
    send(backward, forward_.carries[i].initial, initials_[i], Level::Row);
  }
  visit_level(backward, Level::Row);
  visit_level(backward, Level::Shared);
}

void Reach::visit_level(Loop& backward, Level level) {
  const Graph& graph = forward_.graph;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (!active_[id] || node.level != level) {
      continue;
    }
    if (nodes_[id].size() > kMostTerms) {
      nodes_[id] = Condition::of(nodes_[id].evaluate(backward.graph));
    }
    if (node.op == Op::Branch) {
      send(backward, node.operands[1], of_operand(backward, id, 1), level);
      send(backward, node.operands[2], of_operand(backward, id, 2), level);
      continue;
    }
    for (const Id operand : differentiable_operands(graph, node)) {
      send(backward, operand, nodes_[id], level);
    }
  }
}

void Reach::send(Loop& backward, Id to, const Condition& condition, Level from) {
  if (!active_[to] || condition.size() == 0) {
    return;
  }
  const Level level = forward_.graph[to].level;
  if (from == level || condition.is_always()) {
    nodes_[to] |= condition;
  } else if (may_skip_all_) {
    nodes_[to] |= Condition::of(holds_anywhere(backward.graph, condition, from, level));
  } else {
    nodes_[to] = Condition::always();
  }
}

}  // namespace loopfuse
