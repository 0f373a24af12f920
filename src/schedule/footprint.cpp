#include "schedule/footprint.h"

#include <algorithm>
#include <map>

namespace loopfuse {

Footprint footprint_of(const Schedule& schedule, const Resizer& resize) {
  constexpr int64_t kPerRoutineElement = 64;  // an estimate: about a nanosecond, as scalar code
  Footprint footprint;
  std::map<int, int64_t> weights;
  for (const Phase phase : {Phase::Ahead, Phase::Step, Phase::Behind}) {
    for (const Task& task : schedule.in(phase)) {
      if (const auto* nest = std::get_if<Nest>(&task)) {
        footprint.operations += operations_of(*nest, resize);
        continue;
      }
      if (const auto* routine = std::get_if<RoutineCall>(&task)) {
        const Graph& graph = schedule.loop.graph;
        const Node& node = graph[routine->node];
        footprint.operations += resize(graph[node.operands[0]].elements()) * kPerRoutineElement;
        continue;
      }
      if (std::holds_alternative<HostCall>(task)) {
        continue;
      }
      const lf::Product& p = std::get<ProductCall>(task).product;
      footprint.has_products = true;
      footprint.skips_products |= !std::get<ProductCall>(task).premise.empty();
      footprint.operations += resize(p.batch * p.m * p.n * p.k);
      if (phase == Phase::Step && p.mode == lf::ProductMode::Packed && !p.by_row) {
        weights[p.b.array] = p.batch * p.n * p.k * p.element_bytes;
      } else if (phase != Phase::Step) {
        const int64_t rows = resize(p.mode == lf::ProductMode::Sum ? p.k : p.m);
        footprint.stacked_rows =
            footprint.stacked_rows == 0 ? rows : std::min(footprint.stacked_rows, rows);
      }
    }
  }
  for (const auto& [slot, bytes] : weights) {
    footprint.step_weight_bytes += bytes;
  }
  for (const Slot& slot : schedule.slots) {
    const int64_t bytes = slot.used ? resize(slot.elements) * size_of(slot.dtype) : 0;
    if (slot.storage == Storage::Row || slot.is_kept_once) {
      footprint.row_bytes += bytes;
    } else if (is_per_step(schedule.loop, slot)) {
      (is_port(slot) ? footprint.port_bytes : footprint.chunk_bytes) += bytes;
    }
  }
  return footprint;
}

}  // namespace loopfuse
