#pragma once

#include <map>

#include "schedule/folding.h"
#include "schedule/job_list.h"

namespace loopfuse {

/// Lists the jobs of matrix products, and those that pack or copy their operands.
class ProductJobs {
 public:
  /// Without `folds`, a row's own weights and totals are taken step by step.
  ProductJobs(const Schedule& schedule, JobList& list, bool folds)
      : schedule_(schedule), graph_(schedule.loop.graph), list_(list), folds_(folds) {}

  /// Products read that view through these strides; see folding.h.
  void fold(Id view, const lf::Matrices& matrices) { folded_[view] = matrices; }

  /// Into an array of its own.
  void add(Id id);

  /// Onto what `target` holds.
  void add_onto(Phase phase, Id id, const lf::Matrices& target);

  /// As a term of a total that is summed over `level`.
  void add_term(Phase phase, Id id, const Access& total, Level level, bool is_shared);

  /// Likewise for a shared total, over all rows and steps in one call of cuBLAS, as one long sum.
  void add_stacked_term(Phase phase, Id id, const Access& total, Level level);

 private:
  lf::Matrices operand(Id id);
  lf::Matrices stacked(Phase phase, Id operand, int summed_axis, Level level);
  lf::Product describe(const Node& node, lf::ProductMode mode, const lf::Matrices& target);
  void add_product(Phase phase, const lf::Product& product, Id id);
  [[nodiscard]] bool may_stack_by_row(Id product) const;

  const Schedule& schedule_;
  const Graph& graph_;
  JobList& list_;
  bool folds_;
  std::map<Id, lf::Matrices> folded_;
  std::map<Id, lf::Matrices> packed_;
};

}  // namespace loopfuse
