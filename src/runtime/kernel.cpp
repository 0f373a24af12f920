#include "runtime/kernel.h"

#include <algorithm>
#include <map>

#include "codegen/emit.h"
#include "runtime/cache.h"
#include "runtime/target.h"

namespace loopfuse {
namespace {

Footprint measure(const Schedule& schedule) {
  Footprint footprint;
  std::map<int, int64_t> weights;
  for (const Phase phase : {Phase::Ahead, Phase::Step, Phase::Behind}) {
    for (const Task& task : schedule.in(phase)) {
      if (const auto* nest = std::get_if<Nest>(&task)) {
        footprint.operations += operations_of(*nest);
        continue;
      }
      const lf::Product& p = std::get<ProductCall>(task).product;
      footprint.has_products = true;
      footprint.operations += p.batch * p.m * p.n * p.k;
      if (phase == Phase::Step && p.mode == lf::ProductMode::Packed) {
        weights[p.b.array] = p.batch * p.n * p.k * p.element_bytes;
      } else if (phase != Phase::Step) {
        const int64_t rows = p.mode == lf::ProductMode::Sum ? p.k : p.m;
        footprint.stacked_rows =
            footprint.stacked_rows == 0 ? rows : std::min(footprint.stacked_rows, rows);
      }
    }
  }
  for (const auto& [slot, bytes] : weights) {
    footprint.step_weight_bytes += bytes;
  }
  for (const Slot& slot : schedule.slots) {
    const int64_t bytes = slot.used ? slot.elements * size_of(slot.dtype) : 0;
    if (slot.storage == Storage::Row) {
      footprint.row_bytes += bytes;
    } else if (slot.storage == Storage::Chunk || slot.storage == Storage::Carry) {
      footprint.chunk_bytes += bytes;
    }
  }
  return footprint;
}

}  // namespace

Kernel::Kernel(Loop loop)
    : schedule_(make_schedule(std::move(loop), Dialect::Cpu)), footprint_(measure(schedule_)) {}

std::string Kernel::source() const { return emit(schedule_, host_target().vector_bytes); }

bool Kernel::reads(int input) const {
  return std::ranges::any_of(schedule_.slots, [&](const Slot& slot) {
    return slot.used && slot.storage == Storage::Input && slot.link == input;
  });
}

const lf::Entries& Kernel::entries() const {
  const std::scoped_lock lock(mutex_);
  if (entries_ == nullptr) {
    entries_ = static_cast<const lf::Entries*>(load_symbol(source(), kEntriesSymbol));
  }
  return *entries_;
}

}  // namespace loopfuse
