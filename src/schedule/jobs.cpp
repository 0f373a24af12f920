#include "schedule/jobs.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/error.h"
#include "schedule/absorption.h"
#include "schedule/product_jobs.h"

namespace loopfuse {
namespace {

class JobLister {
 public:
  JobLister(Schedule& schedule, Dialect dialect)
      : schedule_(schedule),
        dialect_(dialect),
        folds_(dialect == Dialect::Cpu && schedule.loop.graph.extents().empty()),
        loop_(schedule.loop),
        graph_(loop_.graph),
        accesses_(schedule.accesses),
        live_(live_nodes(loop_)),
        users_(users_of(loop_, live_)),
        absorption_(find_absorption(graph_, live_, users_, folds_)),
        list_(schedule, dialect),
        products_(schedule, list_, folds_) {}

  std::vector<Job> run() && {
    place_in_outputs();
    for (Id id = 0; id < count_of(live_); ++id) {
      if (live_[id]) {
        visit(id);
      }
    }
    store_carries();
    store_outputs();
    for (const Extent& extent : graph_.extents()) {
      schedule_.extent_slots.push_back(accesses_[loop_.inputs[extent.input].node].slot);
      schedule_.slots[schedule_.extent_slots.back()].used = true;
    }
    return std::move(list_.jobs);
  }

 private:
  void visit_update(Id id) {
    const Node& node = graph_[id];
    const Access& history = accesses_[id] = accesses_[node.operands[0]];
    if (auto placed = placed_by(graph_, id)) {
      placed->second.slot = history.slot;
      store_placed(Phase::Step, graph_[placed->first], placed->second, /*clears=*/false);
    } else {
      list_.add_store(Phase::Step, {.value = node.operands[1], .target = history});
    }
    std::get<Store>(list_.jobs.back().work).combine = static_cast<Combine>(node.attributes[0]);
  }

  /// A value that is an output is computed there, and needs no array of its own.
  void place_in_outputs() {
    for (int port = 0; port < count_of(loop_.outputs); ++port) {
      Id id = loop_.outputs[port].node;
      output_slots_.push_back(list_.add_slot(Storage::Output, graph_[id], port));
      while (graph_[id].op == Op::Reshape) {
        id = graph_[id].operands[0];
      }
      const OpKind kind = graph_[id].kind();
      if (kind != OpKind::Leaf && kind != OpKind::View &&
          graph_[id].level == loop_.outputs[port].level) {
        list_.prefer_home(id, output_slots_.back());
      }
    }
  }

  [[nodiscard]] bool is_history(const Carry& carry) const {
    return !versions_of(graph_, carry).empty();
  }

  int carry_slot(int64_t carry) {
    const auto [entry, is_new] = carry_slots_.try_emplace(carry);
    if (is_new) {
      const Carry& of = loop_.carries.at(carry);
      entry->second =
          list_.add_slot(is_history(of) ? Storage::History : Storage::Carry, graph_[of.state]);
    }
    return entry->second;
  }

  void visit(Id id) {
    const Node& node = graph_[id];
    if (absorption_.absorbed[id]) {
      return;
    }
    if (node.kind() == OpKind::View) {
      visit_view(id);
      return;
    }
    if (node.kind() == OpKind::Routine) {
      list_.jobs.push_back({.phase = list_.phase_of(id),
                            .work = RoutineCall{id},
                            .reads = slots_of_operands(node),
                            .writes = {list_.give_home(id).slot}});
      return;
    }
    switch (node.op) {
      case Op::Input:
        accesses_[id] = list_.whole(list_.add_slot(Storage::Input, node, node.axis()), id);
        break;
      case Op::State:
      case Op::Final:
        accesses_[id] = list_.whole(carry_slot(node.attributes[0]), id);
        break;
      case Op::Constant:
        accesses_[id] = {.strides = Ints(node.rank(), 0)};
        break;
      case Op::Concat:
        store_parts(list_.phase_of(id), node, list_.give_home(id));
        break;
      case Op::Sum:
      case Op::Max:
      case Op::Unwindow:
        absorption_.spreads.contains(id) ? visit_spread(id) : visit_reduction(id);
        break;
      case Op::Scatter:
      case Op::Unprefix:
        store_placed(list_.phase_of(id), node, list_.give_home(id), /*clears=*/true);
        break;
      case Op::Update:
        visit_update(id);
        break;
      case Op::Matmul:
        products_.add(id);
        break;
      case Op::Total:
        visit_total(id);
        break;
      case Op::Gather:
        list_.jobs.push_back({.phase = list_.phase_of(id),
                              .work = id,
                              .values = {node.operands[1]},
                              .reads = {list_.in_memory(node.operands[0]).slot},
                              .writes = {list_.give_home(id).slot}});
        break;
      case Op::Host:
        visit_host(id);
        break;
      default:
        expect(node.kind() == OpKind::Elementwise || node.op == Op::Iota || node.op == Op::InUse,
               "unscheduled op");
        list_.jobs.push_back({.phase = list_.phase_of(id),
                              .work = id,
                              .values = node.operands,
                              .writes = {list_.give_home(id).slot}});
    }
  }

  void visit_view(Id id) {
    const Id operand = graph_[id].operands[0];
    if (auto access =
            access_of_view(graph_, graph_[id], graph_[operand].shape, accesses_[operand])) {
      accesses_[id] = std::move(*access);
    } else if (auto folded =
                   folds_ ? fold_operand(graph_, users_, id, accesses_[operand]) : std::nullopt) {
      products_.fold(id, *folded);
    } else {
      list_.add_store(list_.phase_of(id),
                      {.value = operand, .target = list_.whole(list_.give_home(id).slot, operand)});
    }
  }

  void store_parts(Phase phase, const Node& joined, Access target) {
    for (const Id part : joined.operands) {
      if (absorption_.absorbed[part]) {
        store_parts(phase, graph_[part], target);
      } else {
        list_.add_store(phase, {.value = part, .target = target});
      }
      target.advance(graph_[part].shape[joined.axis()] * target.strides[joined.axis()],
                     graph_.extents());
    }
  }

  /// A reduction is a store through the view that is its transpose.
  void visit_reduction(Id id) {
    const Node& node = graph_[id];
    list_.add_store(
        list_.phase_of(id),
        {.value = node.operands[0],
         .target = access_of_operand(graph_, node, list_.give_home(id)).value_or(Access()),
         .combine = node.op == Op::Max ? Combine::Max : Combine::Add,
         .clears = true});
  }

  void visit_spread(Id id) {
    Spread spread = absorption_.spreads.at(id);
    const Access home = list_.give_home(id);
    if (!spread.matrices) {
      spread.target.slot = home.slot;
      list_.add_store(list_.phase_of(id), {.value = spread.source,
                                           .target = spread.target,
                                           .combine = Combine::Add,
                                           .clears = true});
      return;
    }
    spread.matrices->array = home.slot;
    list_.add_store(list_.phase_of(id),
                    {.value = full_like(loop_.value(id), 0).id(), .target = home});
    products_.add_onto(list_.phase_of(id), spread.source, *spread.matrices);
  }

  /// Stores the values of a Scatter or an Unprefix.
  void store_placed(Phase phase, const Node& node, Access target, bool clears) {
    if (node.op == Op::Unprefix) {
      list_.add_store(phase, {node.operands[0], std::move(target), Combine::Add, clears});
      return;
    }
    const int64_t stride = std::exchange(target.strides[node.axis()], 0);
    list_.add_store(phase, {.value = node.operands[0],
                            .target = std::move(target),
                            .combine = combine_of(node),
                            .clears = clears,
                            .index = node.operands[1],
                            .index_stride = stride});
  }

  std::vector<int> slots_of_operands(const Node& node) {
    std::vector<int> slots;
    slots.reserve(node.operands.size());
    for (const Id operand : node.operands) {
      slots.push_back(list_.in_memory(operand).slot);
    }
    return slots;
  }

  /// One job gives all the results of a call.
  void visit_host(Id id) {
    const Node& node = graph_[id];
    const std::vector<int> reads = slots_of_operands(node);
    const auto [entry, is_new] =
        host_jobs_.try_emplace({HostParts(node).call, node.operands}, count_of(list_.jobs));
    if (is_new) {
      const HostCall call{.results = {}, .number = count_of(schedule_.host_calls)};
      schedule_.host_calls.push_back(call);
      list_.jobs.push_back({.phase = list_.phase_of(id), .work = call, .reads = reads});
    }
    Job& job = list_.jobs[entry->second];
    auto& call = std::get<HostCall>(job.work);
    call.results.push_back(id);
    schedule_.host_calls[call.number] = call;
    job.writes.push_back(list_.give_home(id).slot);
    job.phase = std::min(job.phase, list_.phase_of(id));
    if (is_new) {
      list_.wait_for_conditions(job, id);
    }
  }

  /// When to write out a value that is wanted at `level`.
  [[nodiscard]] Phase phase_of_use(Id id, Level level) const {
    if (graph_[id].level == level) {
      return list_.phase_of(id);
    }
    constexpr Phase kByLevel[] = {Phase::Finish, Phase::End, Phase::Step};
    return kByLevel[static_cast<int>(level)];
  }

  void visit_total(Id id) {
    const Node& node = graph_[id];
    const auto from = static_cast<Level>(node.attributes[0]);
    const bool is_shared = node.level == Level::Shared;
    Access target = list_.give_home(id);
    schedule_.slots[target.slot].used = true;
    Access by_terms = target;
    if (is_shared) {
      const int total = target.slot;
      target.slot = list_.add_slot(Storage::Partial, node, total);
      // On a GPU only the single terms go into a copy for each row.
      by_terms.slot =
          dialect_ == Dialect::Cuda ? list_.add_slot(Storage::Partial, node, total) : target.slot;
    } else {
      list_.add_store(Phase::Begin,
                      {.value = full_like(loop_.value(id), 0).id(), .target = target});
    }
    for (const Id term : node.operands) {
      const Node& added = graph_[term];
      Phase phase = from == Level::Row ? Phase::End : phase_of_use(term, from);
      if (dialect_ == Dialect::Cuda && absorption_.absorbed[term] && is_shared &&
          phase == Phase::Step) {
        phase = Phase::Behind;  // so that the recurrence writes nothing that rows share
      }
      if (!absorption_.absorbed[term]) {
        schedule_.slots[by_terms.slot].by_terms = is_shared;
        list_.add_store(phase, {.value = term, .target = by_terms, .combine = Combine::Add});
      } else if (added.op != Op::Matmul) {
        store_placed(phase, added, target, /*clears=*/false);
      } else if (dialect_ == Dialect::Cuda && is_shared) {
        products_.add_stacked_term(phase, term, target, from);
      } else {
        products_.add_term(phase, term, target, from, is_shared);
      }
    }
  }

  void store_carries() {
    for (int i = 0; i < count_of(loop_.carries); ++i) {
      const Carry& carry = loop_.carries[i];
      const Access target = list_.whole(carry_slot(i), carry.state);
      list_.add_store(Phase::Begin, {.value = carry.initial, .target = target});
      if (!is_history(carry)) {
        list_.add_store(Phase::Step, {.value = carry.next, .target = target, .next_step = true});
      }
    }
  }

  void store_outputs() {
    for (int i = 0; i < count_of(loop_.outputs); ++i) {
      const Port& port = loop_.outputs[i];
      schedule_.slots[output_slots_[i]].used = true;
      if (accesses_[port.node].slot != output_slots_[i]) {
        list_.add_store(phase_of_use(port.node, port.level),
                        {.value = port.node, .target = list_.whole(output_slots_[i], port.node)});
      }
    }
  }

  Schedule& schedule_;
  Dialect dialect_;
  bool folds_;  // cuBLAS takes plain matrices, GPU threads share no sum, and folds are fixed
  Loop& loop_;
  Graph& graph_;
  std::vector<Access>& accesses_;
  NodeSet live_;
  Users users_;
  Absorption absorption_;
  JobList list_;
  ProductJobs products_;
  std::vector<int> output_slots_;
  std::map<int64_t, int> carry_slots_;
  std::map<std::pair<int, std::vector<Id>>, int> host_jobs_;  // by call and operands
};

}  // namespace

std::vector<Job> list_jobs(Schedule& schedule, Dialect dialect) {
  return JobLister(schedule, dialect).run();
}

}  // namespace loopfuse
