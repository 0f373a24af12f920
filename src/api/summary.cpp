#include "api/summary.h"

#include <set>

#include "cuda/backend.h"
#include "ir/text.h"

namespace loopfuse {

Summary summarize(const Program& program) {
  const Prepared& prepared = program.prepared();
  const Schedule& schedule = program.kernel().schedule();
  Summary summary{.rows = prepared.rows};
  constexpr std::pair<Phase, std::string_view> kPlaces[] = {
      {Phase::Setup, "once"},
      {Phase::Begin, "once"},
      {Phase::Ahead, "ahead of the recurrence"},
      {Phase::Behind, "after the recurrence"}};
  std::set<std::string> hoisted;
  for (const auto& [phase, when] : kPlaces) {
    for (const Task& task : schedule.in(phase)) {
      if (const auto* call = std::get_if<ProductCall>(&task)) {
        if (call->product.mode != lf::ProductMode::Pack) {
          hoisted.insert(
              text("matmul at line {}, {}", schedule.loop.graph[call->node].origin.line, when));
        }
        continue;
      }
      std::vector<Id> computed;
      if (const auto* nest = std::get_if<Nest>(&task)) {
        computed = nest->nodes;
      } else if (const auto* routine = std::get_if<RoutineCall>(&task)) {
        computed = {routine->node};
      }
      for (const Id id : computed) {
        const Node& node = schedule.loop.graph[id];
        hoisted.insert(text("{} at line {}, {}", info(node.op).name, node.origin.line, when));
      }
    }
  }
  summary.hoisted.assign(hoisted.begin(), hoisted.end());
  for (const Id id : prepared.tape) {
    const Node& node = prepared.loop.graph[id];
    const std::string label = node.origin.name.empty()
                                  ? text("{} at line {}", info(node.op).name, node.origin.line)
                                  : node.origin.name;
    summary.saved.push_back(text("{} ({} bytes a step)", label, node.bytes() * prepared.rows));
  }
  return summary;
}

std::string source_of(const Program& program, bool is_backward, bool as_cuda) {
  if (as_cuda && !program.backend().is_gpu()) {
    Prepared prepared = program.prepared();
    prepared.lanes = 1;
    prepared.has_vectors = false;
    return cuda::example_source(is_backward ? backward_loop(prepared, program.differentiable()).loop
                                            : forward_loop(prepared));
  }
  return (is_backward ? *program.gradient(program.differentiable()).kernel : program.kernel())
      .source();
}

}  // namespace loopfuse
