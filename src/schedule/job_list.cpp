#include "schedule/job_list.h"

namespace loopfuse {

JobList::JobList(Schedule& schedule, Dialect dialect)
    : schedule_(schedule),
      graph_(schedule.loop.graph),
      phases_(assign_phases(schedule.loop, dialect)),
      sides_(dialect == Dialect::Cpu ? sides_of(schedule.loop)
                                     : std::vector<Premise>(graph_.size())) {
  schedule.accesses.resize(graph_.size());
}

int JobList::add_slot(Storage storage, const Node& node, int link) {
  schedule_.slots.push_back({.storage = storage,
                             .dtype = node.dtype,
                             .elements = node.elements(),
                             .link = link,
                             .name = node.origin.name});
  return count_of(schedule_.slots) - 1;
}

Access JobList::whole(int slot, Id shaped_like) const {
  return {.slot = slot, .strides = contiguous_strides(graph_[shaped_like].shape)};
}

const Access& JobList::give_home(Id id) {
  const Node& node = graph_[id];
  const Storage storage = node.level == Level::Shared ? Storage::Shared : Storage::Row;
  return schedule_.accesses[id] =
             whole(homes_.contains(id) ? homes_[id] : add_slot(storage, node), id);
}

const Access& JobList::in_memory(Id id) {
  Access& access = schedule_.accesses[id];
  if (access.slot < 0) {
    const Node& node = graph_[id];
    const Value scalar = constant(graph_, node.number, node.dtype);
    access.slot = add_slot(Storage::Shared, scalar.node());
    add_store(Phase::Setup, {.value = scalar.id(), .target = {.slot = access.slot}});
  }
  return access;
}

void JobList::add_store(Phase phase, Store store) {
  std::vector<Id> values{store.value};
  if (store.index >= 0) {
    values.push_back(store.index);
  }
  const std::vector<int> writes(store.next_step ? 0 : 1, store.target.slot);
  jobs.push_back({.phase = phase, .work = std::move(store), .values = values, .writes = writes});
}

void JobList::wait_for_conditions(Job& job, Id id) const {
  for (const auto& [flag, holds] : sides_[id]) {
    const int slot = flag < id ? schedule_.accesses[flag].slot : -1;
    if (slot >= 0 && phases_[flag] <= job.phase) {
      job.reads.push_back(slot);
    }
  }
}

}  // namespace loopfuse
