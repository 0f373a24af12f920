#include "schedule/held_weights.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace loopfuse {
namespace {

constexpr int64_t kBlockRegisters = 1 << 16;
constexpr int64_t kMostThreadRegisters = 255;
constexpr int64_t kRegisterBytes = 4;

/// That of a nest that reads the result, so that each block can go on with its own columns.
int64_t period_for(const Schedule& schedule, const DeviceTasks& step, const lf::Product& p) {
  for (const DeviceTask& task : step) {
    for (const Touch& touch : touches_of(schedule, task)) {
      if (touch.slot == p.c.array && touch.period > 0 && p.n % touch.period == 0) {
        return touch.period;
      }
    }
  }
  return p.n;
}

/// Roughly the instructions of one thread. Loads and shuffles go at a quarter of the rate of
/// others.
int64_t cost_of(const lf::Holding& h) {
  constexpr int64_t kSlow = 4;
  constexpr int64_t kPerRound = 12;    // of shuffles, which has to wait for the last
  constexpr int64_t kPerMeeting = 40;  // of the warps of a group
  const int64_t rounds = std::bit_width(static_cast<unsigned>(h.lanes)) - 1;
  return h.terms * h.columns + kSlow * (h.terms + h.columns) + kPerRound * rounds +
         (h.lanes > kWarpThreads ? kPerMeeting : 0);
}

lf::Holding deal(const lf::Product& p, int64_t period, const Residence& residence) {
  lf::Holding h{.k = static_cast<int>(p.k), .n = static_cast<int>(p.n)};
  h.period = residence.blocks == 1 ? p.n : period;
  h.positions = ceil_div(h.period, residence.blocks);
  h.threads = residence.threads;
  std::vector<lf::Holding> choices;
  for (h.lanes = 1; h.lanes <= h.threads; h.lanes *= 2) {
    h.terms = ceil_div(h.k, h.lanes);
    h.columns = ceil_div(h.n / h.period * h.positions, h.threads / h.lanes);
    choices.push_back(h);
  }
  return std::ranges::min(choices, {}, cost_of);
}

/// The registers that the weights must leave free. More would be spilled.
int64_t working_registers(const Residence& residence, const std::map<int, int64_t>& bytes) {
  constexpr int64_t kForAddresses = 40;
  constexpr int64_t kElementsOfNest = 32;
  int64_t most = 0;
  for (const auto& [slot, h] : residence.held) {
    const int64_t rows_in_flight = residence.blocks == 1 ? 1 : 2;
    const int64_t elements =
        std::max<int64_t>(rows_in_flight * h.terms + h.columns, kElementsOfNest);
    most = std::max(most, elements * bytes.at(slot) / kRegisterBytes);
  }
  return kForAddresses + most;
}

}  // namespace

bool has_holdable_weight(const DeviceTask& task) {
  constexpr int64_t kMostElements = 1 << 24;  // more than any GPU has room for
  constexpr int64_t kMostTerms = 1 << 13;     // a thread's share of the row must fit in registers
  const lf::Product& p = task.product;
  return task.kind == DeviceTask::Kind::Product && p.mode == lf::ProductMode::Packed &&
         !task.sized && p.batch * p.m == 1 && p.k <= kMostTerms && p.k * p.n <= kMostElements;
}

void hold_weights(Residence& residence, const Schedule& schedule, const DeviceTasks& step,
                  int64_t most_shared_bytes) {
  std::map<int, int64_t> bytes;  // of an element of each weight
  for (const DeviceTask& task : step) {
    if (const lf::Product& p = task.product; has_holdable_weight(task)) {
      residence.held.try_emplace(p.b.array, deal(p, period_for(schedule, step, p), residence));
      bytes[p.b.array] = p.element_bytes;
    }
  }
  const auto reserve = [&](int64_t size) {
    return static_cast<int>(std::exchange(residence.shared_bytes,
                                          residence.shared_bytes + round_up(size, sizeof(double))));
  };
  for (auto& [slot, h] : residence.held) {
    const int64_t rows = residence.blocks == 1 ? 1 : lf::kRowsPerMeeting;
    const int64_t sums = h.lanes > kWarpThreads ? rows * h.threads / kWarpThreads * h.columns : 0;
    h.sums_offset = reserve(sums * bytes[slot]);
  }
  int64_t registers = std::min(kBlockRegisters / residence.threads, kMostThreadRegisters) -
                      working_registers(residence, bytes);
  for (auto& [slot, h] : residence.held) {
    const int64_t elements = h.terms * h.columns;
    h.in_registers = std::clamp<int64_t>(registers * kRegisterBytes / bytes[slot], 0, elements);
    registers -= h.in_registers * bytes[slot] / kRegisterBytes;
    const int64_t room = (most_shared_bytes - residence.shared_bytes) / (h.threads * bytes[slot]);
    h.in_shared = std::clamp<int64_t>(room, 0, elements - h.in_registers);
    h.offset = reserve(h.in_shared * h.threads * bytes[slot]);
  }
}

}  // namespace loopfuse
