#pragma once

#include "ir/loop.h"

namespace loopfuse {

enum class Dialect : uint8_t { Cpu, Cuda };

/// When a value is computed. Ahead, Step and Behind alternate, one chunk of steps at a time.
enum class Phase : uint8_t {
  Setup,   // once
  Begin,   // once per row
  Ahead,   // for a whole chunk, before its recurrence
  Step,    // the recurrence
  Behind,  // for a whole chunk, after its recurrence
  End,     // once per row, after the last step
  Finish,  // once, after all rows
};

constexpr std::string_view name_of(Phase phase) {
  constexpr std::string_view names[] = {"setup",  "begin", "ahead", "step",
                                        "behind", "end",   "finish"};
  return names[static_cast<int>(phase)];
}

constexpr bool is_per_step(Phase phase) { return phase >= Phase::Ahead && phase <= Phase::Behind; }

constexpr bool takes_many_steps(Phase phase) {
  return phase == Phase::Ahead || phase == Phase::Behind;
}

/// A product with fewer rows than this reuses its other operand too little, and gains from being
/// stacked over several steps.
inline constexpr int64_t kEnoughProductRows = 64;

/// Whether a product's right operand is the same in all its uses, and so is packed once.
inline bool has_weight(const Graph& graph, const Node& product) {
  const Node& weight = graph[product.operands[1]];
  return weight.level == Level::Shared && product.level != Level::Shared &&
         !is_sized(graph.extents(), weight.shape);
}

/// Hoists invariants out of the steps, and moves products with weights that are not on the
/// recurrence ahead of it or behind it, where one product covers many steps. On a GPU, so
/// goes all that is not elementwise: the recurrence keeps only a few of its processors busy.
std::vector<Phase> assign_phases(const Loop& loop, Dialect dialect);

}  // namespace loopfuse
