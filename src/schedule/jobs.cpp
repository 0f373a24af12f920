#include "schedule/jobs.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/error.h"
#include "products/product.h"
#include "schedule/folding.h"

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
        accesses_(schedule.accesses) {}

  std::vector<Job> run() && {
    const NodeSet live = live_nodes(loop_);
    users_ = users_of(loop_, live);
    absorb_producers(live);
    phases_ = assign_phases(loop_, dialect_);
    accesses_.resize(graph_.size());
    sides_ = dialect_ == Dialect::Cpu ? sides_of(loop_) : std::vector<Premise>(graph_.size());
    place_in_outputs();
    for (Id id = 0; id < count_of(live); ++id) {
      if (live[id]) {
        visit(id);
      }
    }
    store_carries();
    store_outputs();
    for (const Extent& extent : graph_.extents()) {
      schedule_.extent_slots.push_back(accesses_[loop_.inputs[extent.input].node].slot);
      schedule_.slots[schedule_.extent_slots.back()].used = true;
    }
    return std::move(jobs_);
  }

 private:
  /// Finds the values that are written straight into the one value that uses them.
  void absorb_producers(const NodeSet& live) {
    absorbed_.resize(graph_.size());
    NodeSet goes_into_history(graph_.size());
    for (Id id = count_of(live) - 1; id >= 0; --id) {
      const Node& node = graph_[id];
      if (!live[id]) {
        continue;
      }
      if (node.op == Op::Unwindow && folds_ && !absorbed_[id]) {
        const Spread& spread = spreads_[id] = trace_spread(graph_, users_, id);
        for (const Id passed : spread.passed) {
          absorbed_[passed] = true;
        }
      }
      for (const Id operand : node.operands) {
        const Node& part = graph_[operand];
        const bool adds = part.op == Op::Matmul || part.op == Op::Unprefix ||
                          (part.op == Op::Scatter && combine_of(part) == Combine::Add);
        const bool fits =
            node.op == Op::Total ? adds : node.op == Op::Concat && part.op == Op::Concat;
        absorbed_[operand] = absorbed_[operand] || (fits && users_[operand].size() == 1);
      }
      const auto is_stored = [&](Id user) {
        return user >= 0 &&
               (graph_[user].op == Op::Update ? placed_by(user).has_value()
                                              : is_reordering(user) && goes_into_history[user]);
      };
      const bool is_placed = node.op == Op::Scatter || node.op == Op::Unprefix;
      goes_into_history[id] =
          (is_placed || is_reordering(id)) && std::ranges::all_of(users_[id], is_stored);
      absorbed_[id] = absorbed_[id] || goes_into_history[id];
    }
  }

  [[nodiscard]] bool is_reordering(Id id) const {
    return graph_[id].op == Op::Reshape || graph_[id].op == Op::Permute;
  }

  /// The Scatter or Unprefix that an Update can do in place, and its strides in the history.
  [[nodiscard]] std::optional<std::pair<Id, Access>> placed_by(Id update) const {
    Id id = graph_[update].operands[1];
    std::optional<Access> target = whole(-1, update);
    for (; target && is_reordering(id); id = graph_[id].operands[0]) {
      target = access_of_operand(graph_, graph_[id], *target);
    }
    if (!target || (graph_[id].op != Op::Scatter && graph_[id].op != Op::Unprefix)) {
      return std::nullopt;
    }
    return std::pair(id, *target);
  }

  void visit_update(Id id) {
    const Node& node = graph_[id];
    const Access& history = accesses_[id] = accesses_[node.operands[0]];
    if (auto placed = placed_by(id)) {
      placed->second.slot = history.slot;
      store_placed(Phase::Step, graph_[placed->first], placed->second, /*clears=*/false);
    } else {
      add_store(Phase::Step, {.value = node.operands[1], .target = history});
    }
    std::get<Store>(jobs_.back().work).combine = static_cast<Combine>(node.attributes[0]);
  }

  /// A value that is an output is computed there, and needs no array of its own.
  void place_in_outputs() {
    for (int port = 0; port < count_of(loop_.outputs); ++port) {
      Id id = loop_.outputs[port].node;
      output_slots_.push_back(add_slot(Storage::Output, graph_[id], port));
      while (graph_[id].op == Op::Reshape) {
        id = graph_[id].operands[0];
      }
      const OpKind kind = graph_[id].kind();
      if (kind != OpKind::Leaf && kind != OpKind::View &&
          graph_[id].level == loop_.outputs[port].level) {
        homes_.try_emplace(id, output_slots_.back());
      }
    }
  }

  int add_slot(Storage storage, const Node& node, int link = -1) {
    schedule_.slots.push_back({.storage = storage,
                               .dtype = node.dtype,
                               .elements = node.elements(),
                               .link = link,
                               .name = node.origin.name});
    return count_of(schedule_.slots) - 1;
  }

  [[nodiscard]] Access whole(int slot, Id shaped_like) const {
    return {.slot = slot, .strides = contiguous_strides(graph_[shaped_like].shape)};
  }

  const Access& give_home(Id id) {
    const Node& node = graph_[id];
    const Storage storage = node.level == Level::Shared ? Storage::Shared : Storage::Row;
    accesses_[id] = whole(homes_.contains(id) ? homes_[id] : add_slot(storage, node), id);
    return accesses_[id];
  }

  [[nodiscard]] bool is_history(const Carry& carry) const {
    return !versions_of(graph_, carry).empty();
  }

  int carry_slot(int64_t carry) {
    const auto [entry, is_new] = carry_slots_.try_emplace(carry);
    if (is_new) {
      const Carry& of = loop_.carries.at(carry);
      entry->second =
          add_slot(is_history(of) ? Storage::History : Storage::Carry, graph_[of.state]);
    }
    return entry->second;
  }

  void add_store(Phase phase, Store store) {
    std::vector<Id> values{store.value};
    if (store.index >= 0) {
      values.push_back(store.index);
    }
    const std::vector<int> writes(store.next_step ? 0 : 1, store.target.slot);
    jobs_.push_back({.phase = phase, .work = std::move(store), .values = values, .writes = writes});
  }

  void visit(Id id) {
    const Node& node = graph_[id];
    if (absorbed_[id]) {
      return;
    }
    if (node.kind() == OpKind::View) {
      visit_view(id);
      return;
    }
    if (node.kind() == OpKind::Routine) {
      jobs_.push_back({.phase = phases_[id],
                       .work = RoutineCall{id},
                       .reads = slots_of_operands(node),
                       .writes = {give_home(id).slot}});
      return;
    }
    switch (node.op) {
      case Op::Input:
        accesses_[id] = whole(add_slot(Storage::Input, node, node.axis()), id);
        break;
      case Op::State:
      case Op::Final:
        accesses_[id] = whole(carry_slot(node.attributes[0]), id);
        break;
      case Op::Constant:
        accesses_[id] = {.strides = Ints(node.rank(), 0)};
        break;
      case Op::Concat:
        store_parts(phases_[id], node, give_home(id));
        break;
      case Op::Sum:
      case Op::Max:
      case Op::Unwindow:
        spreads_.contains(id) ? visit_spread(id) : visit_reduction(id);
        break;
      case Op::Scatter:
      case Op::Unprefix:
        store_placed(phases_[id], node, give_home(id), /*clears=*/true);
        break;
      case Op::Update:
        visit_update(id);
        break;
      case Op::Matmul:
        visit_product(id);
        break;
      case Op::Total:
        visit_total(id);
        break;
      case Op::Gather:
        jobs_.push_back({.phase = phases_[id],
                         .work = id,
                         .values = {node.operands[1]},
                         .reads = {in_memory(node.operands[0]).slot},
                         .writes = {give_home(id).slot}});
        break;
      case Op::Host:
        visit_host(id);
        break;
      default:
        expect(node.kind() == OpKind::Elementwise || node.op == Op::Iota || node.op == Op::InUse,
               "unscheduled op");
        jobs_.push_back({.phase = phases_[id],
                         .work = id,
                         .values = node.operands,
                         .writes = {give_home(id).slot}});
    }
  }

  void visit_view(Id id) {
    const Id operand = graph_[id].operands[0];
    if (auto access =
            access_of_view(graph_, graph_[id], graph_[operand].shape, accesses_[operand])) {
      accesses_[id] = std::move(*access);
    } else if (auto folded =
                   folds_ ? fold_operand(graph_, users_, id, accesses_[operand]) : std::nullopt) {
      folded_[id] = *folded;
    } else {
      add_store(phases_[id], {.value = operand, .target = whole(give_home(id).slot, operand)});
    }
  }

  void store_parts(Phase phase, const Node& joined, Access target) {
    for (const Id part : joined.operands) {
      if (absorbed_[part]) {
        store_parts(phase, graph_[part], target);
      } else {
        add_store(phase, {.value = part, .target = target});
      }
      target.advance(graph_[part].shape[joined.axis()] * target.strides[joined.axis()],
                     graph_.extents());
    }
  }

  /// A reduction is a store through the view that is its transpose.
  void visit_reduction(Id id) {
    const Node& node = graph_[id];
    add_store(phases_[id],
              {.value = node.operands[0],
               .target = access_of_operand(graph_, node, give_home(id)).value_or(Access()),
               .combine = node.op == Op::Max ? Combine::Max : Combine::Add,
               .clears = true});
  }

  void visit_spread(Id id) {
    Spread spread = spreads_.at(id);
    const Access home = give_home(id);
    if (!spread.matrices) {
      spread.target.slot = home.slot;
      add_store(phases_[id], {.value = spread.source,
                              .target = spread.target,
                              .combine = Combine::Add,
                              .clears = true});
      return;
    }
    spread.matrices->array = home.slot;
    add_store(phases_[id], {.value = full_like(loop_.value(id), 0).id(), .target = home});
    const Node& product = graph_[spread.source];
    add_product(phases_[id], describe(product, lf::ProductMode::Add, *spread.matrices),
                spread.source);
    jobs_.back().reads.push_back(home.slot);
  }

  /// Stores the values of a Scatter or an Unprefix.
  void store_placed(Phase phase, const Node& node, Access target, bool clears) {
    if (node.op == Op::Unprefix) {
      add_store(phase, {node.operands[0], std::move(target), Combine::Add, clears});
      return;
    }
    const int64_t stride = std::exchange(target.strides[node.axis()], 0);
    add_store(phase, {.value = node.operands[0],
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
      slots.push_back(in_memory(operand).slot);
    }
    return slots;
  }

  /// One job gives all the results of a call.
  void visit_host(Id id) {
    const Node& node = graph_[id];
    const std::vector<int> reads = slots_of_operands(node);
    const auto [entry, is_new] =
        host_jobs_.try_emplace({HostParts(node).call, node.operands}, count_of(jobs_));
    if (is_new) {
      const HostCall call{.results = {}, .number = count_of(schedule_.host_calls)};
      schedule_.host_calls.push_back(call);
      jobs_.push_back({.phase = phases_[id], .work = call, .reads = reads});
    }
    Job& job = jobs_[entry->second];
    auto& call = std::get<HostCall>(job.work);
    call.results.push_back(id);
    schedule_.host_calls[call.number] = call;
    job.writes.push_back(give_home(id).slot);
    job.phase = std::min(job.phase, phases_[id]);
    if (is_new) {
      wait_for_conditions(job, id);
    }
  }

  /// Constants live in registers, until something other than arithmetic needs their address.
  const Access& in_memory(Id id) {
    if (accesses_[id].slot < 0) {
      const Node& node = graph_[id];
      const Value scalar = constant(graph_, node.number, node.dtype);
      accesses_[id].slot = add_slot(Storage::Shared, scalar.node());
      add_store(Phase::Setup, {.value = scalar.id(), .target = {.slot = accesses_[id].slot}});
    }
    return accesses_[id];
  }

  static lf::Matrices matrices(const Access& access) {
    const Ints& strides = access.strides;
    return {access.slot, access.offset, strides.size() == 3 ? strides[0] : 0,
            strides[strides.size() - 2], strides.back()};
  }

  lf::Matrices operand(Id id) {
    return folded_.contains(id) ? folded_[id] : matrices(in_memory(id));
  }

  lf::Product describe(const Node& node, lf::ProductMode mode, const lf::Matrices& target) {
    return {.mode = mode,
            .element_bytes = static_cast<int>(size_of(node.dtype)),
            .batch = node.rank() == 3 ? node.shape[0] : 1,
            .m = node.shape[node.rank() - 2],
            .n = node.shape.back(),
            .k = graph_[node.operands[0]].shape.back(),
            .a = operand(node.operands[0]),
            .b = operand(node.operands[1]),
            .c = target};
  }

  void add_product(Phase phase, const lf::Product& product, Id id) {
    const Node& node = graph_[id];
    ProductCall call{product, id};
    const bool packs = product.mode == lf::ProductMode::Pack;
    call.sized_offsets[0] = accesses_[node.operands[packs ? 1 : 0]].sized_offsets;
    if (product.mode != lf::ProductMode::Packed) {
      call.sized_offsets[1] = accesses_[node.operands[1]].sized_offsets;
    }
    jobs_.push_back({.phase = phase,
                     .work = call,
                     .reads = {product.a.array, product.b.array},
                     .writes = {product.c.array}});
    if (!packs) {
      wait_for_conditions(jobs_.back(), id);
    }
  }

  /// Has the job of that node run after the conditions which may spare it; see skipping.h.
  void wait_for_conditions(Job& job, Id id) const {
    for (const auto& [flag, holds] : sides_[id]) {
      if (flag < id && phases_[flag] <= job.phase && accesses_[flag].slot >= 0) {
        job.reads.push_back(accesses_[flag].slot);
      }
    }
  }

  /// Whether a row's own weight can be packed, or its own total summed over many steps at once.
  [[nodiscard]] bool may_stack_by_row(Id product) const {
    const Node& node = graph_[product];
    const bool is_folded = folded_.contains(node.operands[0]) || folded_.contains(node.operands[1]);
    return folds_ && node.level == Level::Step && !is_folded;
  }

  void visit_product(Id id) {
    const Node& node = graph_[id];
    lf::Product product = describe(node, lf::ProductMode::Plain, matrices(give_home(id)));
    const Id weight = node.operands[1];
    product.by_row = graph_[weight].level == Level::Row && may_stack_by_row(id);
    if (has_weight(graph_, node) || product.by_row) {
      if (!packed_.contains(weight)) {
        const int64_t elements =
            product.k * round_up(product.n, lf::kPackedRowBytes / product.element_bytes);
        const Node layout{.dtype = node.dtype, .shape = {product.batch, elements}};
        lf::Product pack = product;
        pack.mode = lf::ProductMode::Pack;
        pack.a = pack.b;
        pack.c = packed_[weight] = {
            add_slot(product.by_row ? Storage::Row : Storage::Shared, layout), 0, elements, 0, 0};
        add_product(product.by_row ? Phase::Begin : Phase::Setup, pack, id);
      }
      product.mode = lf::ProductMode::Packed;
      product.b = packed_[weight];
    }
    add_product(phases_[id], product, id);
  }

  /// When to write out a value that is wanted at `level`.
  [[nodiscard]] Phase phase_of_use(Id id, Level level) const {
    if (graph_[id].level == level) {
      return phases_[id];
    }
    constexpr Phase kByLevel[] = {Phase::Finish, Phase::End, Phase::Step};
    return kByLevel[static_cast<int>(level)];
  }

  /// An operand of a product, with its summed axis outermost and no gaps. It is copied if need be.
  lf::Matrices stacked(Phase phase, Id operand, int summed_axis, Level level) {
    const Node& node = graph_[operand];
    const Access& access = in_memory(operand);
    const int free_axis = 2 * node.rank() - 3 - summed_axis;
    const int64_t row_elements = schedule_.slots[access.slot].elements;
    const int64_t terms = node.shape[summed_axis];
    if (node.level == level && (node.shape[free_axis] == 1 || access.strides[free_axis] == 1) &&
        (terms == 1 || access.strides[summed_axis] * terms == row_elements)) {
      return matrices(access);
    }
    Access copy{.slot = add_slot(Storage::Row, node),
                .strides = Ints(node.rank(), node.shape[free_axis])};
    copy.strides[free_axis] = 1;
    copy.strides[summed_axis] = node.elements() / terms;
    add_store(phase, {.value = operand, .target = copy});
    return matrices(copy);
  }

  /// Adds a product over all rows and steps in one call of cuBLAS, as one long sum.
  void add_stacked_product(Phase phase, Id id, const Access& total, Level level) {
    const Node& node = graph_[id];
    lf::Product product = describe(node, lf::ProductMode::Sum, matrices(total));
    product.a = stacked(phase, node.operands[0], node.rank() - 1, level);
    product.b = stacked(phase, node.operands[1], node.rank() - 2, level);
    add_product(phase, product, id);
  }

  void visit_total(Id id) {
    const Node& node = graph_[id];
    const auto from = static_cast<Level>(node.attributes[0]);
    const bool is_shared = node.level == Level::Shared;
    Access target = give_home(id);
    schedule_.slots[target.slot].used = true;
    Access by_terms = target;
    if (is_shared) {
      const int total = target.slot;
      target.slot = add_slot(Storage::Partial, node, total);
      // On a GPU only the single terms go into a copy for each row.
      by_terms.slot =
          dialect_ == Dialect::Cuda ? add_slot(Storage::Partial, node, total) : target.slot;
    } else {
      add_store(Phase::Begin, {.value = full_like(loop_.value(id), 0).id(), .target = target});
    }
    for (const Id term : node.operands) {
      const Node& added = graph_[term];
      Phase phase = from == Level::Row ? Phase::End : phase_of_use(term, from);
      if (dialect_ == Dialect::Cuda && absorbed_[term] && is_shared && phase == Phase::Step) {
        phase = Phase::Behind;  // so that the recurrence writes nothing that rows share
      }
      if (!absorbed_[term]) {
        schedule_.slots[by_terms.slot].by_terms = is_shared;
        add_store(phase, {.value = term, .target = by_terms, .combine = Combine::Add});
      } else if (added.op != Op::Matmul) {
        store_placed(phase, added, target, /*clears=*/false);
      } else if (dialect_ == Dialect::Cuda && is_shared) {
        add_stacked_product(phase, term, target, from);
      } else {
        const bool by_row = !is_shared && may_stack_by_row(term);
        const bool sums = is_shared || by_row;
        lf::Product product =
            describe(added, sums ? lf::ProductMode::Sum : lf::ProductMode::Add, matrices(target));
        product.by_row = by_row;
        const bool stacks = sums && from == Level::Step && product.k < kEnoughProductRows;
        add_product(stacks ? Phase::Behind : phase, product, term);
      }
    }
  }

  void store_carries() {
    for (int i = 0; i < count_of(loop_.carries); ++i) {
      const Carry& carry = loop_.carries[i];
      const Access target = whole(carry_slot(i), carry.state);
      add_store(Phase::Begin, {.value = carry.initial, .target = target});
      if (!is_history(carry)) {
        add_store(Phase::Step, {.value = carry.next, .target = target, .next_step = true});
      }
    }
  }

  void store_outputs() {
    for (int i = 0; i < count_of(loop_.outputs); ++i) {
      const Port& port = loop_.outputs[i];
      schedule_.slots[output_slots_[i]].used = true;
      if (accesses_[port.node].slot != output_slots_[i]) {
        add_store(phase_of_use(port.node, port.level),
                  {.value = port.node, .target = whole(output_slots_[i], port.node)});
      }
    }
  }

  Schedule& schedule_;
  Dialect dialect_;
  bool folds_;  // cuBLAS takes plain matrices, GPU threads share no sum, and folds are fixed
  Loop& loop_;
  Graph& graph_;
  std::vector<Access>& accesses_;
  std::vector<Phase> phases_;
  Users users_;
  std::vector<Premise> sides_;
  NodeSet absorbed_;
  std::map<Id, Spread> spreads_;
  std::map<Id, lf::Matrices> folded_;
  std::map<Id, int> homes_;
  std::vector<int> output_slots_;
  std::map<int64_t, int> carry_slots_;
  std::map<Id, lf::Matrices> packed_;
  std::map<std::pair<int, std::vector<Id>>, int> host_jobs_;  // by call and operands
  std::vector<Job> jobs_;
};

}  // namespace

std::vector<Job> list_jobs(Schedule& schedule, Dialect dialect) {
  return JobLister(schedule, dialect).run();
}

}  // namespace loopfuse
