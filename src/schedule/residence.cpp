#include "schedule/residence.h"

#include <algorithm>
#include <bit>

#include "schedule/held_weights.h"

namespace loopfuse {
namespace {

using Traffic = OnChip::Traffic;
using Way = Touch::Way;

constexpr int64_t kMostThreads = 512;            // leaves each 128 registers
constexpr int64_t kThreadsForMostWeights = 256;  // the fewest that can use all of a block's

bool can_reside(const DeviceTasks& step) {
  return !step.empty() && std::ranges::all_of(step, [](const DeviceTask& task) {
    return task.kind != DeviceTask::Kind::Host && task.map.spreads_rows;
  });
}

/// How many threads a row's largest task has work for.
int64_t wanted_threads(const DeviceTasks& step) {
  constexpr int64_t kHeldPerThread = 32;
  constexpr int64_t kTermsPerThread = 8;
  int64_t most = kWarpThreads;
  for (const DeviceTask& task : step) {
    const int64_t share = has_holdable_weight(task) ? kHeldPerThread : kTermsPerThread;
    const int64_t terms = task.map.folds ? task.map.terms : 1;
    most = std::max({most, task.map.items, task.map.items * terms / share});
  }
  return most;
}

bool has_all_in_registers(const Residence& residence) {
  return std::ranges::all_of(residence.held, [](const auto& entry) {
    return entry.second.in_registers == entry.second.terms * entry.second.columns;
  });
}

/// The ways in which the step uses each slot, in order.
std::map<int, std::vector<Way>> uses_of_slots(const Schedule& schedule, const DeviceTasks& step) {
  std::map<int, std::vector<Way>> uses;
  for (const int slot : schedule.extent_slots) {
    uses[slot].push_back(Way::Reads);
  }
  for (const DeviceTask& task : step) {
    for (const Touch& touch : touches_of(schedule, task)) {
      uses[touch.slot].push_back(touch.way);
    }
  }
  return uses;
}

/// Nothing if the step only writes the slot, or if the cache can keep it because it never changes.
std::optional<OnChip> place_for(const Schedule& schedule, int index, const std::vector<Way>& uses) {
  const Slot& slot = schedule.slots[index];
  const bool is_only_read = std::ranges::count(uses, Way::Reads) == count_of(uses);
  if (is_sized(schedule.loop.graph.extents(), slot.elements)) {
    return std::nullopt;
  }
  if (slot.storage == Storage::Carry) {
    return OnChip{slot.is_read_behind ? Traffic::Recorded : Traffic::Carried, 2};
  }
  if (std::ranges::count(uses, Way::Writes) == count_of(uses)) {
    return std::nullopt;
  }
  if (is_per_step(schedule.loop, slot)) {
    return is_only_read ? OnChip{Traffic::Fetched, lf::kFetchedAhead + 1}
                        : OnChip{Traffic::Written, 2};
  }
  if (is_only_read) {
    return std::nullopt;
  }
  const bool is_temporary = slot.storage == Storage::Row && uses[0] == Way::Writes;
  return OnChip{is_temporary ? Traffic::None : Traffic::Total, 1};
}

/// The smallest go first, since each saves about the same wait.
void place_on_chip(Residence& residence, const Schedule& schedule, const DeviceTasks& step,
                   int64_t most_bytes) {
  std::multimap<int64_t, std::pair<int, OnChip>> by_size;
  for (const auto& [slot, uses] : uses_of_slots(schedule, step)) {
    if (const std::optional<OnChip> place = place_for(schedule, slot, uses)) {
      const int64_t bytes = place->entries * bytes_of(schedule.slots[slot]);
      by_size.emplace(round_up(bytes, sizeof(double)), std::pair(slot, *place));
    }
  }
  for (auto [bytes, entry] : by_size) {
    if (residence.shared_bytes + bytes <= most_bytes) {
      entry.second.offset = residence.shared_bytes;
      residence.on_chip.insert(entry);
      residence.shared_bytes += bytes;
    }
  }
}

/// A touch that no barrier has yet put behind every thread.
struct Pending {
  Touch touch;
  int step;
  int task;
  Wait settled = Wait::Nobody;  // the widest barrier since
};

/// Whom a task must wait for because of an earlier touch. Take an LSTM of width 256 in a crew. The
/// product writes gates `i`, `i + 256`, ... in the block that updates cell `i`. Both have the
/// period 256, so that block waits only for itself. The next product reads all cells, so the crew
/// waits.
Wait wait_between(const Schedule& schedule, const Pending& earlier, const Pending& later) {
  const Touch& a = earlier.touch;
  const Touch& b = later.touch;
  const bool is_one_entry = !is_per_step(schedule.loop, schedule.slots[a.slot]) ||
                            earlier.step + a.next_step == later.step + b.next_step;
  // A value is written once, in parts that do not overlap. Unless sizes change, each thread also
  // has the same elements at every step.
  const bool has_same_threads = earlier.step == later.step || schedule.loop.graph.extents().empty();
  const bool are_in_order =
      has_same_threads && (a.way == Way::Writes || earlier.task == later.task);
  if (a.slot != b.slot || !is_one_entry ||
      (a.way == b.way && (a.way == Way::Reads || are_in_order))) {
    return Wait::Nobody;
  }
  const Wait wait = a.period > 0 && a.period == b.period ? Wait::Block : Wait::Crew;
  return wait > earlier.settled ? wait : Wait::Nobody;
}

/// Goes through two steps, to see what the second needs of the first.
void place_waits(Residence& residence, const Schedule& schedule, const DeviceTasks& step) {
  const bool is_block = residence.blocks == 1;  // which waits between steps in any case
  residence.waits.assign(step.size(), Wait::Nobody);
  std::vector<Pending> pending;
  for (int turn = 0; turn < (is_block ? 1 : 2); ++turn) {
    for (int task = 0; task < count_of(step); ++task) {
      std::vector<Touch> touches = touches_of(schedule, step[task]);
      if (has_holdable_weight(step[task])) {
        touches[0].period = residence.held.at(step[task].product.b.array).period;
      }
      Wait& wait = residence.waits[task];
      for (const Touch& touch : touches) {
        for (const Pending& earlier : pending) {
          wait = std::max(wait, wait_between(schedule, earlier, {touch, turn, task}));
        }
      }
      for (Pending& earlier : pending) {
        earlier.settled =
            std::max(earlier.settled, is_block && wait != Wait::Nobody ? Wait::Crew : wait);
      }
      for (const Touch& touch : touches) {
        pending.push_back({touch, turn, task});
      }
      wait = is_block ? std::min(wait, Wait::Block) : wait;
    }
  }
}

}  // namespace

std::optional<Residence> reside_in_block(const Schedule& schedule, const DeviceTasks& step,
                                         DeviceLimits limits) {
  constexpr int64_t kSpareBytes = 4 << 10;  // for the sums of the weights' warps
  if (!can_reside(step)) {
    return std::nullopt;
  }
  const auto with_threads = [&](int64_t threads) {
    Residence residence{.threads = threads};
    place_on_chip(residence, schedule, step, limits.shared_bytes - kSpareBytes);
    hold_weights(residence, schedule, step, limits.shared_bytes);
    return residence;
  };
  const uint64_t wanted = std::min(wanted_threads(step), kMostThreads);
  Residence residence = with_threads(static_cast<int64_t>(std::bit_ceil(wanted)));
  if (!has_all_in_registers(residence)) {
    residence = with_threads(kThreadsForMostWeights);
  }
  place_waits(residence, schedule, step);
  return residence.shared_bytes <= limits.shared_bytes ? std::optional(residence) : std::nullopt;
}

std::optional<Residence> reside_in_crew(const Schedule& schedule, const DeviceTasks& step,
                                        DeviceLimits limits) {
  if (!can_reside(step) || limits.processors < 2) {
    return std::nullopt;
  }
  DeviceTasks others = step;
  const bool has_weights = std::erase_if(others, has_holdable_weight) > 0;
  const int64_t threads = has_weights ? kThreadsForMostWeights : kMostThreads;
  const int64_t fewest_blocks =
      std::clamp<int64_t>(wanted_threads(others) / (2 * threads), 2, limits.processors);
  // Each block of a crew reads all of a row, so the crew is no larger than the weights need.
  Residence residence;
  for (int64_t crews = limits.processors / fewest_blocks; crews > 0; --crews) {
    residence = {.blocks = limits.processors / crews, .threads = threads};
    hold_weights(residence, schedule, step, limits.shared_bytes);
    if (has_all_in_registers(residence)) {
      break;
    }
  }
  place_waits(residence, schedule, step);
  return residence.shared_bytes <= limits.shared_bytes ? std::optional(residence) : std::nullopt;
}

}  // namespace loopfuse
