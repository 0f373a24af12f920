#include "autodiff/forward.h"

#include <algorithm>
#include <map>

#include "autodiff/reach.h"

namespace loopfuse {
namespace {

using Sums = std::map<Id, Value>;

void add_to(Value& total, Value term) { total = plus(total, term); }

Values operands_of(Value value) {
  Values operands;
  for (const Id operand : value.node().operands) {
    operands.emplace_back(value.graph(), operand);
  }
  return operands;
}

/// `seeds` has a tangent for each result of a gradient rule, which is linear in `placeholders`.
/// Going through that rule in reverse gives the tangent that `wanted`, one of them, stands beside.
Value transposed(Graph& graph, Sums seeds, std::span<const Id> placeholders, Id wanted) {
  NodeSet is_linear(graph.size());
  for (Id id = std::ranges::min(placeholders); id < graph.size(); ++id) {
    const std::vector<Id> operands = differentiable_operands(graph, graph[id]);
    is_linear[id] = std::ranges::count(placeholders, id) > 0 ||
                    std::ranges::any_of(operands, [&](Id x) -> bool { return is_linear[x]; });
  }
  for (auto entry = seeds.rbegin(); entry != seeds.rend(); ++entry) {
    const Value result(graph, entry->first);
    if (!is_linear[result.id()] || !entry->second || result.op() == Op::Cotangent) {
      continue;
    }
    if (result.op() == Op::Custom) {
      add_to(seeds[result.operand(0).id()], entry->second);
      continue;
    }
    const Grads grads = info(result.op()).vjp({operands_of(result), result, entry->second});
    for (int i = 0; i < count_of(grads); ++i) {
      if (const Id operand = result.node().operands[i]; is_linear[operand]) {
        add_to(seeds[operand], grads[i]);
      }
    }
  }
  return seeds[wanted];
}

/// The terms of Totals, histories and what is stored in those. All are worked on in place, so no
/// clearing may stand between them.
NodeSet kept_in_place(const Loop& loop) {
  NodeSet found = terms_of_totals(loop);
  const NodeSet histories = history_nodes(loop);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    found[id] = found[id] || histories[id] || node.op == Op::Total;
    for (const Id stored :
         node.op == Op::Update ? stored_by(loop.graph, node) : std::vector<Id>{}) {
      found[stored] = true;
    }
  }
  return found;
}

/// Appends the tangents to a copy of the graph, so that ids keep their meaning.
///
/// A state may start without a tangent, and zero is no substitute where a derivative is infinite.
/// So until a node has one, its tangent may hold anything, and is cleared where it joins another.
class ForwardWalk {
 public:
  ForwardWalk(const Loop& primal, const PortSet& inputs)
      : primal_(primal),
        loop_(primal),
        active_(influenced_by(primal, inputs)),
        outputs_(differentiable_outputs(primal, inputs)),
        is_in_place_(kept_in_place(primal)),
        tangents_(primal.graph.size()),
        present_(primal.graph.size(), Condition::always()) {
    for (int i = 0; i < count_of(inputs); ++i) {
      if (const Port& port = primal.inputs[i]; inputs[i]) {
        const Node& node = label(port.node);
        tangents_[port.node] = loop_.add_input(node.dtype, node.shape, port.level, port.row_axis);
      }
    }
  }

  TangentLoop run() && {
    TangentLoop result;
    result.outputs = outputs_;
    const NodeSet useful = influencing(primal_, result.outputs);
    std::vector<std::pair<Id, int>> flags;  // a next value, and the carry that says if it has one
    for (const Carry& carry : primal_.carries) {
      const bool is_used = useful[carry.state] || useful[carry.next];
      const bool is_carried = is_used && active_[carry.state];
      carries_.push_back(is_carried ? count_of(loop_.carries) : -1);
      if (is_carried) {
        label(carry.state);
        tangents_[carry.state] = loop_.add_carry(loop_.value(carry.initial));
      }
      if (is_carried && !active_[carry.initial] && !is_in_place_[carry.state]) {
        flags.emplace_back(carry.next, count_of(loop_.carries));
        present_[carry.state] =
            Condition::of(loop_.add_carry(constant(loop_.graph, 0, DType::Bool)));
      }
    }
    for (Id id = 0; id < primal_.graph.size(); ++id) {
      if (active_[id] && useful[id] && !tangents_[id]) {
        label(id);
        present_[id] = presence_of(id);
        tangents_[id] = tangent_of(loop_.value(id));
      }
    }
    for (const auto& [next, flag] : flags) {
      loop_.carries[flag].next = present_[next].evaluate(loop_.graph).id();
    }
    for (int i = 0; i < count_of(carries_); ++i) {
      if (carries_[i] >= 0) {
        loop_.carries[carries_[i]].initial = tangent_or_zero(primal_.carries[i].initial).id();
        loop_.carries[carries_[i]].next = tangent_or_zero(primal_.carries[i].next).id();
      }
    }
    for (const Port& port : primal_.outputs) {
      if (active_[port.node]) {
        loop_.outputs.push_back({tangent_or_zero(port.node).id(), port.level, port.row_axis});
      }
    }
    result.loop = remove_dead_nodes(loop_);
    return result;
  }

 private:
  const Node& label(Id id) {
    const Node& node = primal_.graph[id];
    const std::string& name = node.origin.name;
    loop_.graph.set_origin({name.empty() ? "" : "t_" + name, node.origin.line});
    return node;
  }

  [[nodiscard]] Condition presence_of(Id id) const {
    Condition any;
    for (const Id operand : differentiable_operands(primal_.graph, primal_.graph[id])) {
      any |= tangents_[operand] ? present_[operand] : Condition();
    }
    return is_in_place_[id] || any.size() == 0 ? Condition::always() : any;
  }

  /// `term` comes from the tangent of `source`, and is wanted whenever `wider` holds.
  Value gated(Value term, Id source, const Condition& wider) {
    if (!term || present_[source] == wider || present_[source].is_always()) {
      return term;
    }
    return elementwise(Op::Branch, {present_[source].evaluate(loop_.graph), term, 0});
  }

  Value tangent_for(Value user, Id operand) {
    return gated(tangents_[operand], operand, present_[user.id()]);
  }

  Value tangent_or_zero(Id id, const Condition& wider = Condition::always()) {
    return tangents_[id] ? gated(tangents_[id], id, wider) : full_like(loop_.value(id), 0);
  }

  Value tangent_of(Value value) {
    if (value.op() == Op::Final) {
      return loop_.final_value(carries_[value.node().attributes[0]]);
    }
    if (value.op() == Op::Custom) {
      return CustomParts(value.node()).tangent >= 0 ? by_forward_rule(value) : by_backward(value);
    }
    if (value.op() == Op::Update && !tangents_[value.node().operands[1]]) {
      return tangents_[value.node().operands[0]];
    }
    const Tangent rule = info(value.op()).jvp;
    switch (rule) {
      case Tangent::ByElement:
        return by_element(value);
      case Tangent::Linear:
        return linear(value);
      case Tangent::OfSecond:
        return of_second(value);
      case Tangent::Product:
        return by_product_rule(value);
      case Tangent::Transposed:
        return by_transposing(value);
      case Tangent::None:
        break;
    }
    return {};
  }

  Value by_element(Value value) {
    Value total;
    for (int i = 0; i < count_of(value.node().operands); ++i) {
      if (const Id operand = value.node().operands[i]; tangents_[operand]) {
        const Grads terms = info(value.op()).vjp({operands_of(value), value, tangents_[operand]});
        add_to(total, gated(terms.at(i), operand, present_[value.id()]));
      }
    }
    return total;
  }

  /// The tangent of a detached value is detached too.
  Value of_second(Value value) {
    const Value tangent = tangent_for(value, value.node().operands[1]);
    return tangent && value.operand(0).op() == Op::Detach ? detach(tangent) : tangent;
  }

  Value linear(Value value) {
    Node node = value.node();
    node.origin = {};
    if (node.op == Op::Total) {
      std::erase_if(node.operands, [&](Id term) { return !tangents_[term]; });
    }
    for (Id& operand : node.operands) {
      if (is_float(primal_.graph[operand].dtype)) {
        operand = tangent_or_zero(operand, present_[value.id()]).id();
      }
    }
    return node.operands.empty() ? Value() : build(loop_.graph, std::move(node));
  }

  Value by_product_rule(Value value) {
    Value total;
    for (int i = 0; i < count_of(value.node().operands); ++i) {
      if (const Value tangent = tangent_for(value, value.node().operands[i])) {
        Node node = value.node();
        node.origin = {};
        node.operands[i] = tangent.id();
        add_to(total, build(loop_.graph, std::move(node)));
      }
    }
    return total;
  }

  Value by_transposing(Value value) {
    const Id placeholder = loop_.graph.add({.op = Op::Cotangent,
                                            .dtype = value.dtype(),
                                            .shape = value.shape(),
                                            .attributes = {kOfOwnRule, loop_.graph.size()},
                                            .level = value.level()});
    const Grads grads = info(value.op()).vjp({operands_of(value), value, loop_.value(placeholder)});
    Sums seeds;
    for (int i = 0; i < count_of(grads); ++i) {
      if (grads[i]) {
        add_to(seeds[grads[i].id()], tangent_for(value, value.node().operands[i]));
      }
    }
    return transposed(loop_.graph, std::move(seeds), {&placeholder, 1}, placeholder);
  }

  Value by_forward_rule(Value value) {
    const CustomParts parts(value.node());
    Substitution rule(loop_.graph);
    rule.replace(value.node().operands[0], value);  // a result that the rule reads keeps it
    for (size_t i = 0; i < parts.inputs.size(); ++i) {
      rule.replace(parts.input_tangents[i], tangent_or_zero(parts.inputs[i], present_[value.id()]));
    }
    return rule(parts.tangent);
  }

  Value by_backward(Value value) {
    const CustomParts parts(value.node());
    Sums seeds;
    for (size_t i = 0; i < parts.inputs.size(); ++i) {
      add_to(seeds[parts.gradients[i]], tangent_for(value, parts.inputs[i]));
    }
    const Value tangent = transposed(loop_.graph, std::move(seeds), parts.cotangents,
                                     parts.cotangents[value.node().attributes[2]]);
    Substitution finish(loop_.graph);
    finish.replace(value.node().operands[0], value);  // a result that the rule reads keeps it
    for (const Id cotangent : parts.cotangents) {
      finish.replace(cotangent, full_like(loop_.value(cotangent), 1));  // a rule may test it for 0
    }
    return tangent ? finish(tangent.id()) : tangent;
  }

  const Loop& primal_;
  Loop loop_;
  NodeSet active_;
  PortSet outputs_;
  NodeSet is_in_place_;
  Values tangents_;                 // by node of the original
  std::vector<Condition> present_;  // likewise: when it has a tangent
  std::vector<int> carries_;        // for each of the original's: that of its tangent, or -1
};

}  // namespace

TangentLoop with_tangents(const Loop& loop, const PortSet& inputs) {
  return ForwardWalk(loop, inputs).run();
}

}  // namespace loopfuse
