#pragma once

#include <set>

#include "autodiff/activity.h"

namespace loopfuse {

/// A condition on boolean scalars of a graph, as a choice among sets of them that hold together.
class Condition {
 public:
  /// Never holds.
  Condition() = default;
  static Condition always() { return Condition({Term{}}); }
  static Condition of(Value flag) { return Condition({Term{{flag.id(), true}}}); }

  [[nodiscard]] bool is_always() const { return *this == always(); }
  /// This, and that `flag` has the given value.
  [[nodiscard]] Condition when(Value flag, bool holds) const;
  Condition& operator|=(const Condition& other);
  bool operator==(const Condition&) const = default;

  [[nodiscard]] size_t size() const { return terms_.size(); }
  [[nodiscard]] Value evaluate(Graph& graph) const;

 private:
  using Term = std::set<std::pair<Id, bool>>;

  explicit Condition(std::set<Term> terms) : terms_(std::move(terms)) {}
  void add(const Term& term);

  std::set<Term> terms_;
};

/// The steps at which a gradient reaches each node.
///
/// PyTorch's backward never visits an output that the loss leaves out, a branch that was not taken,
/// or the part of the last step that only prepares the next. A zero gradient is no substitute,
/// since it gives NaN where a derivative is infinite.
class Reach {
 public:
  /// `outputs` says when each output of `forward` has a gradient. Conditions are computed in
  /// `backward`, which starts as a copy of the forward graph, and may get carries for them.
  Reach(const Loop& forward, const NodeSet& active, std::vector<Condition> outputs, Loop& backward);

  [[nodiscard]] const Condition& of_node(Id id) const { return nodes_[id]; }
  [[nodiscard]] const Condition& of_output(int output) const { return outputs_[output]; }
  /// When later steps, or the final value, give a gradient to a carry's next value.
  [[nodiscard]] const Condition& of_next(int carry) const { return nexts_[carry]; }
  [[nodiscard]] const Condition& of_initial(int carry) const { return initials_[carry]; }
  /// When a node passes its gradient on to the operand in that position.
  [[nodiscard]] Condition of_operand(Loop& backward, Id id, int position) const;

 private:
  void propagate(Loop& backward);
  void visit_level(Loop& backward, Level level);
  void send(Loop& backward, Id to, const Condition& condition, Level from);

  const Loop& forward_;
  const NodeSet& active_;
  std::vector<Condition> outputs_;
  std::vector<bool> has_final_;  // for each carry
  std::vector<bool> is_steady_;  // for each carry: whether every step's next value is reached
  bool may_skip_all_ = false;    // whether some node may be reached at no step at all
  std::vector<Condition> nodes_;
  std::vector<Condition> nexts_;
  std::vector<Condition> initials_;
};

}  // namespace loopfuse
