#include "schedule/skipping.h"

#include <algorithm>
#include <map>

namespace loopfuse {
namespace {

/// Walks the tasks of the steps from the last to the first, noting when each slot is needed.
class SkipFinder {
 public:
  explicit SkipFinder(Schedule& schedule)
      : schedule_(schedule), graph_(schedule.loop.graph), demands_(schedule.slots.size()) {
    for (const Phase phase : {Phase::Ahead, Phase::Step, Phase::Behind}) {
      for (Task& task : schedule.tasks[static_cast<size_t>(phase)]) {
        tasks_.emplace_back(phase, &task);
        if (const auto* nest = std::get_if<Nest>(&task)) {
          for (const Store& store : nest->stores) {
            last_writers_[store.target.slot] = count_of(tasks_) - 1;
          }
        }
      }
    }
  }

  void run() {
    for (position_ = count_of(tasks_) - 1; position_ >= 0; --position_) {
      Task& task = *tasks_[position_].second;
      if (auto* nest = std::get_if<Nest>(&task)) {
        visit_nest(*nest);
        continue;
      }
      Premise premise;
      if (auto* call = std::get_if<ProductCall>(&task)) {
        premise = call->premise = readable(premise_of(*call));
      } else if (auto* routine = std::get_if<RoutineCall>(&task)) {
        premise = routine->premise = readable(premise_of(schedule_.accesses[routine->node].slot));
      } else {
        auto& host = std::get<HostCall>(task);
        Demand demand;
        for (const Id result : host.results) {
          demand.add_use(premise_of(schedule_.accesses[result].slot));
        }
        premise = host.premise = readable(demand.premise());
      }
      for (const int slot : slots_read_by(schedule_, task)) {
        demands_[slot].add_use(premise);
      }
      need_flags(premise);
    }
  }

 private:
  [[nodiscard]] Premise premise_of(int slot) const {
    const Storage storage = schedule_.slots[slot].storage;
    const bool lasts_one_step = storage == Storage::Row || storage == Storage::Chunk;
    return lasts_one_step ? demands_[slot].premise() : Premise();
  }

  [[nodiscard]] Premise premise_of(const Store& store) const {
    if (is_total(store)) {
      return store.combine == Combine::Add ? premise_of_nonzero(graph_, store.value) : Premise();
    }
    return premise_of(store.target.slot);
  }

  /// A product that is added must have two operands of zeros, since zero times NaN is no zero.
  [[nodiscard]] Premise premise_of(const ProductCall& call) const {
    if (call.product.mode == lf::ProductMode::Plain ||
        call.product.mode == lf::ProductMode::Packed) {
      return premise_of(call.product.c.array);
    }
    Demand demand;
    for (const Id operand : graph_[call.node].operands) {
      demand.add_use(premise_of_nonzero(graph_, operand));
    }
    return demand.premise();
  }

  /// Whether the flag is in memory for each of its steps when the current task begins.
  [[nodiscard]] bool is_readable(Id flag) const {
    const Access& access = schedule_.accesses[flag];
    if (access.slot < 0 || !access.sized_offsets.empty() || !schedule_.slots[access.slot].used) {
      return false;
    }
    const Storage storage = schedule_.slots[access.slot].storage;
    const auto writer = last_writers_.find(access.slot);
    if (writer == last_writers_.end()) {
      return storage == Storage::Input || graph_[flag].level != Level::Step;
    }
    const bool is_within_step =
        tasks_[writer->second].first == Phase::Step && tasks_[position_].first == Phase::Step;
    const bool has_each_step = storage == Storage::Chunk || storage == Storage::Output;
    return writer->second < position_ &&
           (has_each_step || (storage == Storage::Row && is_within_step));
  }

  [[nodiscard]] Premise readable(Premise premise) const {
    std::erase_if(premise, [&](const auto& part) { return !is_readable(part.first); });
    return premise;
  }

  void need_flags(const Premise& premise) {
    for (const auto& [flag, holds] : premise) {
      demands_[schedule_.accesses[flag].slot].add_use({});
    }
  }

  void visit_nest(Nest& nest) {
    Demand whole;
    for (const Store& store : nest.stores) {
      whole.add_use(premise_of(store));
    }
    nest.premise = readable(whole.premise());
    need_flags(nest.premise);

    std::map<Id, Demand> within;
    const auto use = [&](Id id, const Premise& premise) {
      if (std::ranges::binary_search(nest.nodes, skip_unit_reshapes(graph_, id))) {
        within[skip_unit_reshapes(graph_, id)].add_use(premise);
      } else if (graph_[id].op != Op::Constant) {
        demands_[schedule_.accesses[id].slot].add_use(premise);
      }
    };
    for (const Store& store : nest.stores) {
      use(store.value, is_total(store) ? nest.premise : premise_of(store));
      if (store.index >= 0) {
        use(store.index, nest.premise);
      }
    }
    for (auto id = nest.nodes.rbegin(); id != nest.nodes.rend(); ++id) {
      const Node& node = graph_[*id];
      // Stale numbers may flow into a side that is not taken, but not into an address or a check.
      const bool is_checked =
          node.op == Op::Gather || node.op == Op::CheckIndex || divides_integers(node);
      const Premise own = is_checked ? nest.premise : within[*id].premise();
      for (int i = 0; i < count_of(node.operands); ++i) {
        Premise premise = premise_of_operand(graph_, node, i);
        premise.insert(own.begin(), own.end());
        use(node.operands[i], premise);
      }
    }
  }

  Schedule& schedule_;
  const Graph& graph_;
  std::vector<std::pair<Phase, Task*>> tasks_;  // in running order
  std::map<int, int> last_writers_;             // the position of a nest, by slot
  std::vector<Demand> demands_;                 // by slot
  int position_ = 0;
};

}  // namespace

void find_skipped_tasks(Schedule& schedule) { SkipFinder(schedule).run(); }

}  // namespace loopfuse
