#include "autodiff/reverse_walk.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "autodiff/reach.h"
#include "ir/error.h"

namespace loopfuse {
namespace {

// A broadcast's gradient is summed once, after the steps, if the unsummed total stays in cache.
constexpr int64_t kLargestRepeatedTotal = 16 << 10;

/// Whether it can be added into an array without an array of its own.
bool adds_in_place(Value term) {
  return term.op() == Op::Matmul || term.op() == Op::Scatter || term.op() == Op::Unprefix;
}

/// Whether it is the gradient of a whole history, and not of one read.
bool is_running(Value gradient) {
  return gradient.op() == Op::State || gradient.op() == Op::Update;
}

/// A gradient for part of a node: the elements from `start` along `axis`.
struct Piece {
  int axis;
  int64_t start;
  Value gradient;
};

/// Joins pieces side by side, where padding each and adding them would cost a pass per piece.
Value join_pieces(const std::vector<Piece>& pieces, int axis, Value whole) {
  std::set<int64_t> cuts{whole.size(axis)};
  for (const Piece& piece : pieces) {
    if (piece.axis == axis) {
      cuts.insert({piece.start, piece.start + piece.gradient.size(axis)});
    }
  }
  if (cuts.size() == 1) {
    return {};
  }
  cuts.erase(0);
  Values parts;
  int64_t begin = 0;
  for (const int64_t end : cuts) {
    Value part;
    for (const auto& [along, start, gradient] : pieces) {
      if (along == axis && start <= begin && end <= start + gradient.size(axis)) {
        part = plus(part, slice(gradient, axis, begin - start, end - begin));
      }
    }
    parts.push_back(part ? part : slice(full_like(whole, 0), axis, begin, end - begin));
    begin = end;
  }
  return concat(parts, axis);
}

/// At a step that does not reach a node, its gradient may hold anything. It is cleared where it
/// joins one that is reached more often.
class ReverseWalk {
 public:
  ReverseWalk(const Loop& forward, const PortSet& wanted, const Given& given, Depth depth,
              std::vector<Id> tape)
      : forward_(forward),
        depth_(depth),
        tape_(std::move(tape)),
        loop_{.graph = forward.graph, .inputs = forward.inputs, .carries = {}, .outputs = {}},
        active_(influenced_by(forward, wanted)),
        histories_(history_nodes(forward)),
        inbox_(forward.graph.size()) {
    const NodeSet useful = influencing(forward, given.outputs);
    for (Id id = 0; id < forward.graph.size(); ++id) {
      active_[id] = active_[id] && useful[id];
      if (active_[id] && forward.graph[id].op == Op::Custom) {
        first_result_.try_emplace(CustomParts(forward.graph[id]).cotangents[0], id);
      }
    }
    seed(given);
  }

  Backward run() && {
    // Steps first: what reaches an initial state or an invariant is known only after them.
    visit_level(Level::Step);
    close_carries();
    visit_level(Level::Row);
    visit_level(Level::Shared);
    Backward backward;
    std::vector<Port> flags;
    for (int i = 0; i < count_of(forward_.inputs); ++i) {
      const Port& port = forward_.inputs[i];
      const Value gradient = collect(port.node);
      if (!gradient) {
        continue;
      }
      const Condition& reached = reach_->of_node(port.node);
      loop_.outputs.push_back({gated(gradient, reached).id(), port.level, port.row_axis});
      backward.differentiated.push_back(i);
      if (!reached.is_always()) {
        flags.push_back({.node = reached.evaluate(loop_.graph).id(), .level = port.level});
        backward.flagged.push_back(i);
      }
    }
    loop_.outputs.insert(loop_.outputs.end(), flags.begin(), flags.end());
    backward.loop = std::move(loop_);
    return backward;
  }

 private:
  /// What a node has received, by the level of the sender.
  struct Inbox {
    std::map<Level, Values> whole;
    std::vector<Piece> pieces;
  };

  /// A carry of the forward loop, and the one that takes its gradient back.
  struct Reversed {
    int forward;
    int backward;
  };

  /// When each output has a gradient.
  std::vector<Condition> add_presence_inputs(const Given& given) {
    std::vector<Condition> conditions(given.outputs.size());
    for (size_t i = 0; i < conditions.size(); ++i) {
      if (given.partial[i]) {
        conditions[i] = Condition::of(loop_.add_input(DType::Bool, {}, Level::Step));
      } else if (given.outputs[i]) {
        conditions[i] = Condition::always();
      }
    }
    return conditions;
  }

  void seed(const Given& given) {
    Values gradients;
    for (const Port& port : forward_.outputs) {
      const Node& node = forward_.graph[port.node];
      loop_.graph.set_origin(gradient_origin(port.node));
      gradients.push_back(loop_.add_input(node.dtype, node.shape, port.level, port.row_axis));
    }
    loop_.graph.set_origin({.name = "reached"});
    reach_.emplace(forward_, active_, add_presence_inputs(given), loop_);

    std::map<int64_t, Value> at_end;
    for (int i = 0; i < count_of(forward_.outputs); ++i) {
      const Port& port = forward_.outputs[i];
      const Node& node = forward_.graph[port.node];
      loop_.graph.set_origin(gradient_origin(port.node));
      if (given.outputs[i] && node.op == Op::Final) {
        at_end[node.attributes[0]] = plus(at_end[node.attributes[0]], gradients[i]);
      } else if (given.outputs[i] && node.op == Op::Total) {
        for (const Id term : node.operands) {
          send(term, gradients[i], Level::Step, Condition::always());
        }
      } else if (given.outputs[i]) {
        send(port.node, gradients[i], port.level, reach_->of_output(i));
      }
    }
    for (int i = 0; i < count_of(forward_.carries); ++i) {
      const Carry& carry = forward_.carries[i];
      if (active_[carry.next] || active_[carry.state]) {
        loop_.graph.set_origin(gradient_origin(carry.state));
        const Value zero = full_like(loop_.value(carry.state), 0);
        reversed_.push_back({i, count_of(loop_.carries)});
        const Value gradient = loop_.add_carry(at_end[i] ? at_end[i] : zero);
        send(carry.next, gradient, Level::Step, reach_->of_next(i));
      }
    }
  }

  void close_carries() {
    for (const auto& [forward, backward] : reversed_) {
      const Carry& carry = forward_.carries[forward];
      const Value gradient = collect(carry.state);
      const Value zero = full_like(loop_.value(carry.state), 0);
      loop_.carries[backward].next = (gradient ? gradient : zero).id();
      send(carry.initial, loop_.final_value(backward), Level::Row, reach_->of_initial(forward));
    }
  }

  void visit_level(Level level) {
    for (Id id = forward_.graph.size() - 1; id >= 0; --id) {
      const Node& node = forward_.graph[id];
      if (active_[id] && node.level == level && node.kind() != OpKind::Leaf) {
        loop_.graph.set_origin(gradient_origin(id));
        const Value gradient = collect(id);
        loop_.graph.set_origin({.line = node.origin.line});
        if (node.op == Op::Custom) {
          visit_custom(id, gradient);
        } else if (gradient) {
          visit(id, gradient);
        }
      }
    }
  }

  void visit(Id id, Value gradient) {
    const Node& node = forward_.graph[id];
    if (node.op == Op::Slice && node.attributes[2] == 1) {
      const Id whole = node.operands[0];
      gradient = gated(gradient, reach_->of_node(id), reach_->of_node(whole));
      inbox_[whole].pieces.push_back({node.axis(), node.attributes[1], gradient});
      return;
    }
    Vjp vjp{.in = {}, .out = loop_.value(id), .grad = gradient};
    for (const Id operand : node.operands) {
      vjp.in.push_back(loop_.value(operand));
    }
    const Grads grads = info(node.op).vjp(vjp);
    for (int i = 0; i < count_of(grads); ++i) {
      send(node.operands[i], grads[i], node.level, reach_->of_operand(loop_, id, i));
    }
  }

  /// A custom backward need not be linear, so it runs once, on the gradients of all its results.
  void visit_custom(Id id, Value gradient) {
    const Node& node = forward_.graph[id];
    const CustomParts parts(node);
    Substitution& rule = rules_.try_emplace(parts.cotangents[0], loop_.graph).first->second;
    if (gradient) {
      rule.replace(parts.cotangents[node.attributes[2]], gated(gradient, reach_->of_node(id)));
    }
    if (depth_ == Depth::Again) {
      rule.replace(node.operands[0], loop_.value(id));  // a result that the rule reads keeps it
    }
    Condition& is_called = custom_calls_[parts.cotangents[0]];
    is_called |= reach_->of_node(id);
    if (first_result_.at(parts.cotangents[0]) != id) {
      return;
    }
    if (std::ranges::none_of(parts.cotangents, [&](Id each) { return rule.replaces(each); })) {
      return;  // only a TangentOf reads it
    }
    for (const Id cotangent : parts.cotangents) {
      if (!rule.replaces(cotangent)) {
        rule.replace(cotangent, full_like(loop_.value(cotangent), 0));
      }
    }
    for (size_t i = 0; i < parts.inputs.size(); ++i) {
      send(parts.inputs[i], rule(parts.gradients[i]), node.level, is_called);
    }
  }

  /// A Branch lets the next derivative skip what this one leaves out.
  [[nodiscard]] Value only_if(Value flag, Value x) const {
    return elementwise(depth_ == Depth::Again ? Op::Branch : Op::Where, {flag, x, 0});
  }

  /// Zero unless `flag` holds. Views stay outermost, so that products can still read through them,
  /// unless the tape holds only the view.
  Value cleared(Value x, Value flag) const {
    if (x.node().kind() != OpKind::View || std::ranges::count(tape_, x.id()) > 0) {
      return only_if(flag, x);
    }
    Node view = x.node();
    view.operands = {cleared(x.operand(0), flag).id()};
    return build(x.graph(), std::move(view));
  }

  /// As `cleared`, for a term of a total: a product or a scatter must stay one to add into it.
  Value cleared_term(Value term, Value flag) const {
    if (!adds_in_place(term)) {
      return only_if(flag, term);
    }
    Node node = term.node();
    for (Id& id : node.operands) {
      const Value operand(term.graph(), id);
      id = is_float(operand.dtype()) && operand.level() >= flag.level()
               ? cleared(operand, flag).id()
               : id;
    }
    return build(term.graph(), std::move(node));
  }

  /// A gradient that exists when `holds` does, made safe to use whenever `wider` does.
  Value gated(Value gradient, const Condition& holds,
              const Condition& wider = Condition::always()) {
    if (!gradient || holds.is_always() || holds == wider) {
      return gradient;
    }
    return only_if(holds.evaluate(loop_.graph), gradient);
  }

  void send(Id to, Value gradient, Level from, const Condition& holds) {
    if (!gradient || !active_[to] || holds.size() == 0) {
      return;
    }
    const Value target = loop_.value(to);
    if (gradient.op() == Op::Matmul && from > target.level() && is_transposition(target)) {
      // Produce a weight's gradient in the weight's own layout, and spare a transposition.
      send(target.operand(0).id(),
           matmul(transpose(gradient.operand(1)), transpose(gradient.operand(0))), from, holds);
      return;
    }
    if (target.op() == Op::Broadcast && from > target.level() &&
        target.node().bytes() > kLargestRepeatedTotal) {
      const Vjp vjp{.in = {target.operand(0)}, .out = target, .grad = gradient};
      send(target.operand(0).id(), info(Op::Broadcast).vjp(vjp).at(0), from, holds);
      return;
    }
    if (histories_[to]) {
      const bool is_valid = is_running(gradient) || holds.is_always();
      gradient = is_valid ? gradient : cleared_term(gradient, holds.evaluate(loop_.graph));
    } else if (from == target.level()) {
      gradient = gated(gradient, holds, reach_->of_node(to));
    } else if (!holds.is_always()) {
      gradient = cleared_term(gradient, holds.evaluate(loop_.graph));
    }
    inbox_[to].whole[from].push_back(gradient);
  }

  /// The gradient of a history is one too: each read adds to its own entries.
  Value collect_history(Id id) {
    const Values& terms = inbox_[id].whole[Level::Step];
    const auto running = std::ranges::find_if(terms, is_running);
    expect(running != terms.end(), "the gradient of a history is not carried");
    Value gradient = *running;
    for (const Value& term : terms) {
      gradient = is_running(term) ? gradient : update(gradient, term, Combine::Add);
    }
    return gradient;
  }

  Value collect(Id id) {
    if (histories_[id] && !inbox_[id].whole.empty()) {
      return collect_history(id);
    }
    const Value whole = loop_.value(id);
    Value gradient;
    for (const auto& [from, terms] : inbox_[id].whole) {
      if (from > whole.level()) {
        gradient = plus(gradient, total(terms, from, whole.level()));
        continue;
      }
      for (const Value& term : terms) {
        gradient = plus(gradient, term);
      }
    }
    for (int axis = 0; axis < whole.rank(); ++axis) {
      gradient = plus(gradient, join_pieces(inbox_[id].pieces, axis, whole));
    }
    return gradient;
  }

  Value total(const Values& terms, Level from, Level to) {
    Node node{.op = Op::Total,
              .dtype = terms[0].dtype(),
              .shape = terms[0].shape(),
              .attributes = {static_cast<int64_t>(from)},
              .level = to};
    Value plain;  // products and scatters add into the total directly; the rest are added first
    for (const Value& term : terms) {
      if (adds_in_place(term)) {
        node.operands.push_back(term.id());
      } else {
        plain = plus(plain, term);
      }
    }
    if (plain) {
      node.operands.push_back(plain.id());
    }
    return build(loop_.graph, std::move(node));
  }

  [[nodiscard]] Origin gradient_origin(Id id) const {
    const Origin& origin = forward_.graph[id].origin;
    return {origin.name.empty() ? "" : "d_" + origin.name, origin.line};
  }

  const Loop& forward_;
  Depth depth_;
  std::vector<Id> tape_;
  Loop loop_;
  NodeSet active_;
  NodeSet histories_;
  std::vector<Inbox> inbox_;
  std::optional<Reach> reach_;
  std::vector<Reversed> reversed_;
  std::map<Id, Id> first_result_;         // of each custom function, by its first placeholder
  std::map<Id, Condition> custom_calls_;  // likewise: when its backward runs
  std::map<Id, Substitution> rules_;      // likewise: its backward, with real gradients
};

}  // namespace

Backward walk_in_reverse(const Loop& forward, const PortSet& wanted, const Given& given,
                         Depth depth, std::vector<Id> tape) {
  return ReverseWalk(forward, wanted, given, depth, std::move(tape)).run();
}

}  // namespace loopfuse
