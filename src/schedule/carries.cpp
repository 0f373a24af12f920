#include "schedule/carries.h"

#include <algorithm>
#include <map>

#include "schedule/nest_walk.h"

namespace loopfuse {
namespace {

class CarryKeeper {
 public:
  explicit CarryKeeper(Schedule& schedule)
      : schedule_(schedule),
        graph_(schedule.loop.graph),
        steps_(schedule.tasks[static_cast<size_t>(Phase::Step)]) {}

  void run() {
    for (Slot& slot : schedule_.slots) {
      slot.is_kept_once = slot.storage == Storage::Carry && !slot.is_read_behind;
    }
    // Trades come first: a carry that another takes over must not be overwritten.
    for (Task& task : steps_) {
      if (auto* nest = std::get_if<Nest>(&task)) {
        std::erase_if(nest->stores, [&](const Store& store) { return trades(store); });
      }
    }
    for (int position = 0; position < count_of(steps_); ++position) {
      if (auto* nest = std::get_if<Nest>(&steps_[position])) {
        redirect_stores(*nest, position);
      }
    }
    std::erase_if(steps_, [](const Task& task) {
      return std::holds_alternative<Nest>(task) && std::get<Nest>(task).stores.empty();
    });
    list_trades();
  }

 private:
  [[nodiscard]] bool is_next_value(const Store& store) const {
    return store.next_step && schedule_.slots[store.target.slot].is_kept_once;
  }

  [[nodiscard]] bool is_taken_over(int slot) const {
    return std::ranges::any_of(sources_, [&](const auto& trade) { return trade.second == slot; });
  }

  /// Whether the slot's memory goes to `carry` by the trades so far, or is its own.
  [[nodiscard]] bool leads_back(int slot, int carry) const {
    return slot == carry || (sources_.contains(slot) && leads_back(sources_.at(slot), carry));
  }

  /// Notes a trade in the place of the store, if that only copies a whole array.
  bool trades(const Store& store) {
    constexpr int64_t kFewestBytes = 256;  // fewer are copied as soon as two arrays are traded
    const Node& value = graph_[store.value];
    const Access& access = schedule_.accesses[store.value];
    if (!is_next_value(store) || value.level != Level::Step || value.bytes() < kFewestBytes) {
      return false;
    }
    const Slot& source = schedule_.slots[access.slot];
    const bool is_whole = source.elements == value.elements() && access.offset == 0 &&
                          access.sized_offsets.empty() && has_plain_strides(access, value.shape);
    const bool is_free = source.is_kept_once || (source.storage == Storage::Row && source.used);
    if (!is_whole || !is_free || is_taken_over(access.slot) ||
        leads_back(access.slot, store.target.slot)) {
      return false;
    }
    sources_[store.target.slot] = access.slot;
    return true;
  }

  static bool has_plain_strides(const Access& access, const Shape& shape) {
    const Ints plain = contiguous_strides(shape);
    for (int axis = 0; axis < count_of(shape); ++axis) {
      if (shape[axis] != 1 && access.strides[axis] != plain[axis]) {
        return false;
      }
    }
    return true;
  }

  /// Whether nothing reads an element of the old value once the nest has stored the new one.
  [[nodiscard]] bool may_overwrite(const Store& store, int position) const {
    const int carry = store.target.slot;
    const Nest& nest = std::get<Nest>(steps_[position]);
    const NestWalk walk(schedule_, nest);
    const auto reads_elsewhere = [&](const Access& source) {
      return source.slot == carry && source != walk.target_of(store);
    };
    const auto gathers_from_it = [&](Id id) {
      return graph_[id].op == Op::Gather && walk.table_of(id).slot == carry;
    };
    const auto reads_it = [&](const Task& task) {
      return slots_read_by(schedule_, task).contains(carry);
    };
    return !is_taken_over(carry) && std::ranges::none_of(walk.sources(), reads_elsewhere) &&
           std::ranges::none_of(nest.nodes, gathers_from_it) &&
           std::none_of(steps_.begin() + position + 1, steps_.end(), reads_it);
  }

  void redirect_stores(Nest& nest, int position) {
    for (Store& store : nest.stores) {
      if (!is_next_value(store)) {
        continue;
      }
      store.next_step = false;
      if (!may_overwrite(store, position)) {
        Slot spare = schedule_.slots[store.target.slot];
        spare.storage = Storage::Row;
        spare.is_kept_once = false;
        sources_[store.target.slot] = count_of(schedule_.slots);
        store.target.slot = count_of(schedule_.slots);
        schedule_.slots.push_back(std::move(spare));
      }
    }
  }

  /// A carry gives its memory away before it takes another's.
  void list_trades() {
    while (!sources_.empty()) {
      const auto first = std::ranges::find_if(
          sources_, [&](const auto& trade) { return !is_taken_over(trade.first); });
      schedule_.trades.emplace_back(*first);
      sources_.erase(first);
    }
  }

  Schedule& schedule_;
  const Graph& graph_;
  std::vector<Task>& steps_;
  std::map<int, int> sources_;  // for a carry, the slot in which a step leaves its next value
};

}  // namespace

void keep_carries_once(Schedule& schedule) { CarryKeeper(schedule).run(); }

}  // namespace loopfuse
