#include "schedule/schedule.h"

#include <algorithm>
#include <map>

#include "ir/text.h"
#include "schedule/carries.h"
#include "schedule/groups.h"
#include "schedule/jobs.h"
#include "schedule/nest_walk.h"
#include "schedule/skipping.h"
#include "schedule/split_nests.h"

namespace loopfuse {
namespace {

/// Turns jobs into tasks, and gives memory to each value that does not stay in registers.
class Fuser {
 public:
  Fuser(Schedule& schedule, Dialect dialect)
      : schedule_(schedule),
        dialect_(dialect),
        graph_(schedule.loop.graph),
        jobs_(list_jobs(schedule, dialect)),
        writers_(schedule.slots.size()),
        needs_(jobs_.size()) {}

  void run() {
    find_needs();
    std::vector<Group> groups = group_jobs(graph_, jobs_, needs_);
    if (dialect_ == Dialect::Cpu) {
      groups = cut_long_groups(jobs_, needs_, groups);
    }
    for (const Group& group : groups) {
      allocate_slots(group);
    }
    for (const Group& group : groups) {
      schedule_.tasks[static_cast<size_t>(jobs_[group[0]].phase)].push_back(form_task(group));
    }
  }

 private:
  /// The job that has `value` in registers, if any.
  [[nodiscard]] int computed_by(Id value) const {
    const auto found = computes_.find(skip_unit_reshapes(graph_, value));
    return found == computes_.end() ? -1 : found->second;
  }

  [[nodiscard]] int slot_of(Id value) const {
    return graph_[value].op == Op::Constant ? -1 : schedule_.accesses[value].slot;
  }

  void find_needs() {
    for (int j = 0; j < count_of(jobs_); ++j) {
      const Job& job = jobs_[j];
      const auto need_slot = [&](int slot, int in_registers) {
        for (const int writer : writers_[slot]) {
          if (jobs_[writer].phase == job.phase) {
            needs_[j].push_back({writer, writer != in_registers});
          }
        }
      };
      for (const Id value : job.values) {
        if (slot_of(value) >= 0) {
          need_slot(slot_of(value), computed_by(value));
        }
      }
      for (const int slot : job.reads) {
        need_slot(slot, -1);
      }
      for (const int slot : job.writes) {
        writers_[slot].push_back(j);
      }
      if (const Id* id = std::get_if<Id>(&job.work)) {
        computes_[*id] = j;
      }
    }
  }

  /// A per-step value needs a place for each step, unless it is written and read within one.
  void use_slot(int index, Phase phase) {
    Slot& slot = schedule_.slots[index];
    slot.used = true;
    slot.is_read_behind = slot.is_read_behind || phase == Phase::Behind;
    if (slot.storage == Storage::Row && !writers_[index].empty()) {
      const Phase written = jobs_[writers_[index][0]].phase;
      if (is_per_step(written) && (written != Phase::Step || phase != Phase::Step)) {
        slot.storage = Storage::Chunk;
      }
    }
  }

  void allocate_slots(const Group& group) {
    for (const int j : group) {
      const Job& job = jobs_[j];
      for (const Id value : job.values) {
        if (slot_of(value) >= 0 && !std::ranges::binary_search(group, computed_by(value))) {
          use_slot(slot_of(value), job.phase);
        }
      }
      for (const int slot : job.reads) {
        use_slot(slot, job.phase);
      }
      if (!std::holds_alternative<Id>(job.work)) {
        std::ranges::for_each(job.writes, [&](int slot) { use_slot(slot, job.phase); });
      }
    }
  }

  [[nodiscard]] Task form_task(const Group& group) const {
    const auto& first = jobs_[group[0]].work;
    if (const auto* product = std::get_if<ProductCall>(&first)) {
      return *product;
    }
    if (const auto* routine = std::get_if<RoutineCall>(&first)) {
      return *routine;
    }
    if (const auto* host = std::get_if<HostCall>(&first)) {
      return *host;
    }
    Nest nest{.domain = domain_of(graph_, jobs_[group[0]])};
    for (const int j : group) {
      if (const auto* store = std::get_if<Store>(&jobs_[j].work)) {
        nest.stores.push_back(*store);
        continue;
      }
      const Id id = std::get<Id>(jobs_[j].work);
      nest.nodes.push_back(id);
      if (schedule_.slots[jobs_[j].writes[0]].used) {
        nest.stores.push_back({.value = id, .target = schedule_.accesses[id]});
      }
    }
    return nest;
  }

  Schedule& schedule_;
  Dialect dialect_;
  const Graph& graph_;
  std::vector<Job> jobs_;
  std::vector<std::vector<int>> writers_;  // of each slot
  std::map<Id, int> computes_;
  std::vector<std::vector<Need>> needs_;
};

std::string describe(const Graph& graph, const Task& task) {
  if (const auto* nest = std::get_if<Nest>(&task)) {
    return text("nest over [{}], computes [{}], stores {}", join(nest->domain), join(nest->nodes),
                nest->stores.size());
  }
  if (const auto* routine = std::get_if<RoutineCall>(&task)) {
    return text("{} computes [{}]", info(graph[routine->node].op).name, routine->node);
  }
  if (const auto* host = std::get_if<HostCall>(&task)) {
    return text("host call computes [{}]", join(host->results));
  }
  const lf::Product& p = std::get<ProductCall>(task).product;
  return p.mode == lf::ProductMode::Pack ? text("packs [{}, {}]", p.k, p.n)
                                         : text("product [{0}, {1}] x [{1}, {2}]", p.m, p.k, p.n);
}

}  // namespace

Id skip_unit_reshapes(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.op == Op::Reshape && squeezed(node.shape) == squeezed(graph[node.operands[0]].shape)) {
    return skip_unit_reshapes(graph, node.operands[0]);
  }
  return id;
}

std::set<int> slots_read_by(const Schedule& schedule, const Task& task) {
  if (const auto* call = std::get_if<ProductCall>(&task)) {
    return {call->product.a.array, call->product.b.array};
  }
  std::set<int> slots;
  if (const auto* nest = std::get_if<Nest>(&task)) {
    const NestWalk walk(schedule, *nest);
    for (const Access& source : walk.sources()) {
      slots.insert(source.slot);
    }
    return slots;
  }
  const auto* routine = std::get_if<RoutineCall>(&task);
  const Id result = routine != nullptr ? routine->node : std::get<HostCall>(task).results[0];
  for (const Id operand : schedule.loop.graph[result].operands) {
    slots.insert(schedule.accesses[operand].slot);
  }
  return slots;
}

Schedule make_schedule(Loop loop, Dialect dialect) {
  Schedule schedule{.loop = std::move(loop)};
  Fuser(schedule, dialect).run();
  if (dialect == Dialect::Cuda) {
    split_nests(schedule);
  } else {
    find_skipped_tasks(schedule);
    keep_carries_once(schedule);
  }
  return schedule;
}

std::string task_name(Phase phase, int position) { return text("{}_{}", name_of(phase), position); }

std::string print(const Schedule& schedule) {
  std::string listing;
  for (int index = 0; index < count_of(schedule.tasks); ++index) {
    const auto phase = static_cast<Phase>(index);
    for (int i = 0; i < count_of(schedule.in(phase)); ++i) {
      const Task& task = schedule.in(phase)[i];
      listing += text("{}: {}\n", task_name(phase, i), describe(schedule.loop.graph, task));
    }
  }
  return listing;
}

}  // namespace loopfuse
