#include "derive.h"

#include "passes/spread_terms.h"
#include "pipeline.h"

namespace loopfuse {

TangentLoop derive_tangents(const Loop& loop, const PortSet& inputs) {
  TangentLoop result = with_tangents(remove_dead_nodes(loop), inputs);
  result.loop = after("with_tangents", spread_terms(result.loop));
  return result;
}

MappedLoop derive_mapped(const Loop& loop, const PortSet& inputs, int64_t members) {
  MappedLoop result = map_members(remove_dead_nodes(loop), inputs, members);
  result.loop = after("map_members", std::move(result.loop));
  return result;
}

Loop derive_taped(const Loop& loop, const PortSet& wanted) {
  return after("with_tape", with_tape(remove_dead_nodes(loop), wanted));
}

GradientStages derive_gradient(const Loop& loop, const PortSet& wanted, const Given& given) {
  GradientStages result = gradient_stages(remove_dead_nodes(loop), wanted, given);
  for (Stage& stage : result.stages) {
    stage.loop = after("gradient_stages", spread_terms(stage.loop));
  }
  return result;
}

}  // namespace loopfuse
