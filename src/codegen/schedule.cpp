#include "codegen/schedule.h"

#include <algorithm>
#include <limits>
#include <map>

#include "codegen/jobs.h"

namespace loopfuse {
namespace {

/// Groups jobs into nests. Jobs run in waves: those of one wave and shape share a nest, and a
/// value that is not passed in registers must come from an earlier wave.
class Fuser {
 public:
  explicit Fuser(Schedule& schedule)
      : schedule_(schedule),
        graph_(schedule.loop.graph),
        jobs_(list_jobs(schedule)),
        writers_(schedule.slots.size()),
        needs_(jobs_.size()),
        waves_(jobs_.size()) {}

  void run() {
    find_needs();
    assign_waves();
    allocate_slots();
    form_tasks();
  }

 private:
  struct Need {
    int job;
    int delay;  // in waves
  };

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
            needs_[j].push_back({writer, writer == in_registers ? 0 : 1});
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
      if (job.writes >= 0) {
        writers_[job.writes].push_back(j);
      }
      if (const Id* id = std::get_if<Id>(&job.work)) {
        computes_[*id] = j;
      }
    }
  }

  /// As early as possible; then arithmetic is put off until its first use, to stay in registers.
  void assign_waves() {
    for (int j = 0; j < count_of(jobs_); ++j) {
      for (const Need& need : needs_[j]) {
        waves_[j] = std::max(waves_[j], waves_[need.job] + need.delay);
      }
    }
    constexpr int kUnneeded = std::numeric_limits<int>::max();
    std::vector<int> latest(jobs_.size(), kUnneeded);
    for (int j = count_of(jobs_) - 1; j >= 0; --j) {
      if (latest[j] != kUnneeded && std::holds_alternative<Id>(jobs_[j].work)) {
        waves_[j] = latest[j];
      }
      for (const Need& need : needs_[j]) {
        latest[need.job] = std::min(latest[need.job], waves_[j] - need.delay);
      }
    }
  }

  /// A per-step value needs a place for each step, unless it is written and read within one.
  void use_slot(int index, Phase phase) {
    Slot& slot = schedule_.slots[index];
    slot.used = true;
    if (slot.storage == Storage::Row && !writers_[index].empty()) {
      const Phase written = jobs_[writers_[index][0]].phase;
      if (is_per_step(written) && (written != Phase::Step || phase != Phase::Step)) {
        slot.storage = Storage::Chunk;
      }
    }
  }

  void allocate_slots() {
    for (int j = 0; j < count_of(jobs_); ++j) {
      const Job& job = jobs_[j];
      for (const Id value : job.values) {
        const int source = computed_by(value);
        const bool in_registers =
            source >= 0 && jobs_[source].phase == job.phase && waves_[source] == waves_[j];
        if (!in_registers && slot_of(value) >= 0) {
          use_slot(slot_of(value), job.phase);
        }
      }
      for (const int slot : job.reads) {
        use_slot(slot, job.phase);
      }
      if (job.writes >= 0 && !std::holds_alternative<Id>(job.work)) {
        use_slot(job.writes, job.phase);
      }
    }
  }

  void form_tasks() {
    std::map<std::pair<Phase, int>, std::vector<int>> by_wave;
    for (int j = 0; j < count_of(jobs_); ++j) {
      by_wave[{jobs_[j].phase, waves_[j]}].push_back(j);
    }
    for (const auto& [when, members] : by_wave) {
      std::vector<Task>& tasks = schedule_.tasks[static_cast<size_t>(when.first)];
      std::map<Shape, size_t> nests;
      const auto nest_for = [&](Id value) -> Nest& {
        const Shape domain = squeezed(graph_[value].shape);
        const auto [entry, is_new] = nests.try_emplace(domain, tasks.size());
        if (is_new) {
          tasks.emplace_back(Nest{.domain = domain});
        }
        return std::get<Nest>(tasks[entry->second]);
      };
      for (const int j : members) {
        if (const auto* product = std::get_if<ProductCall>(&jobs_[j].work)) {
          tasks.emplace_back(*product);
        } else if (const auto* store = std::get_if<Store>(&jobs_[j].work)) {
          nest_for(store->value).stores.push_back(*store);
        } else {
          const Id id = std::get<Id>(jobs_[j].work);
          Nest& nest = nest_for(id);
          nest.nodes.push_back(id);
          if (schedule_.slots[jobs_[j].writes].used) {
            nest.stores.push_back({.value = id, .target = schedule_.accesses[id]});
          }
        }
      }
    }
  }

  Schedule& schedule_;
  const Graph& graph_;
  std::vector<Job> jobs_;
  std::vector<std::vector<int>> writers_;  // of each slot
  std::map<Id, int> computes_;
  std::vector<std::vector<Need>> needs_;
  std::vector<int> waves_;
};

}  // namespace

Id skip_unit_reshapes(const Graph& graph, Id id) {
  const Node& node = graph[id];
  if (node.op == Op::Reshape && squeezed(node.shape) == squeezed(graph[node.operands[0]].shape)) {
    return skip_unit_reshapes(graph, node.operands[0]);
  }
  return id;
}

Schedule make_schedule(Loop loop) {
  Schedule schedule{.loop = std::move(loop)};
  Fuser(schedule).run();
  return schedule;
}

}  // namespace loopfuse
