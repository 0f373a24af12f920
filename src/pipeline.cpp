#include "pipeline.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "ir/demand.h"
#include "ir/text.h"
#include "passes/across_rows.h"
#include "passes/choose_lanes.h"
#include "passes/gather_scatters.h"
#include "passes/shape_products.h"
#include "passes/simplify.h"
#include "passes/sink_slices.h"
#include "passes/split_rows.h"
#include "passes/stage_reductions.h"
#include "passes/widen_sums.h"

namespace loopfuse {
namespace {

/// A test build leaves out the passes that this variable names, so that the fuzzer can show that
/// no result depends on them.
bool is_skipped([[maybe_unused]] std::string_view pass) {
#ifdef LOOPFUSE_VERIFY_PASSES
  const char* names = std::getenv("LOOPFUSE_TEST_SKIP");
  return names != nullptr && std::string_view(names).find(pass) != std::string_view::npos;
#else
  return false;
#endif
}

Loop run_optional(Loop (*pass)(const Loop&), std::string_view name, const Loop& loop) {
  return is_skipped(name) ? loop : after(name, pass(loop));
}

int64_t choose_lanes(const Loop& loop, int64_t rows, int64_t vector_bytes, const PortSet& wanted) {
  const int64_t lanes = is_skipped("across_rows") ? 1 : possible_lanes(loop, rows, vector_bytes);
  const bool is_forced = is_skipped("gains_from_lanes");
  const bool is_trained = std::ranges::count(wanted, true) > 0;
  const bool gains = lanes > 1 && gains_from_lanes(loop, rows, vector_bytes, is_trained);
  return is_forced || gains ? lanes : 1;
}

Loop finished(Loop loop, const Prepared& prepared, bool is_backward) {
  loop = after("simplify", simplify(loop));
  if (prepared.rows == 1 && prepared.has_vectors) {
    loop = run_optional(inline_small_products, "inline_small_products", loop);
  }
  if (prepared.lanes > 1) {
    const NodeSet by_row = nodes_by_row(prepared.loop);
    TapePorts tape{.by_row = {}, .are_inputs = is_backward};
    for (const Id id : prepared.tape) {
      tape.by_row.push_back(by_row[id]);
    }
    loop = after("across_rows", across_rows(loop, prepared.lanes, tape));
  }
  return after("widen_sums", widen_sums(loop));
}

}  // namespace

void dump(std::string_view stage, const std::function<std::string()>& listing) {
  const char* setting = std::getenv("LOOPFUSE_DUMP");
  if (setting != nullptr && *setting != '\0' && std::string_view(setting) != "0") {
    std::cerr << text("== after {}\n{}\n", stage, listing());
  }
}

Loop after(std::string_view pass, Loop loop) {
  dump(pass, [&] { return print(loop); });
#ifdef LOOPFUSE_VERIFY_PASSES
  verify(loop, pass);
#endif
  return loop;
}

Prepared prepare(const Loop& lowered, const PortSet& wanted, int64_t given_rows,
                 int64_t vector_bytes) {
  dump("lowering", [&] { return print(lowered); });
  verify(lowered, "lowering");
  // Before autodiff, because the gradient of a weight is a sum over rows.
  auto [loop, rows] = given_rows > 0 || is_skipped("split_rows")
                          ? RowSplit{remove_dead_nodes(lowered), std::max<int64_t>(given_rows, 1)}
                          : split_rows(remove_dead_nodes(lowered), wanted);
  loop = after("split_rows", std::move(loop));
  // Before autodiff, so that gradients inherit the shapes.
  loop = run_optional(shape_products, "shape_products", loop);
  loop = run_optional(sink_slices, "sink_slices", loop);
  std::vector<Id> tape = choose_tape(loop, wanted);
  const int64_t lanes = given_rows > 0 ? 1 : choose_lanes(loop, rows, vector_bytes, wanted);
  return {std::move(loop), rows, wanted, std::move(tape), lanes, vector_bytes > 0};
}

Loop forward_loop(const Prepared& prepared) {
  Loop loop = prepared.loop;
  const std::vector<Premise> sides = sides_of(loop);
  for (const Id id : prepared.tape) {
    // A host call in a branch is taped, but should still be made only at the steps that take it.
    Value taped = loop.value(id);
    for (const auto& [flag, holds] : taped.op() == Op::Host ? sides[id] : Premise()) {
      const Value condition = reshape(loop.value(flag), {});
      taped = holds ? elementwise(Op::Branch, {condition, taped, 0})
                    : elementwise(Op::Branch, {condition, 0, taped});
    }
    loop.outputs.push_back({.node = taped.id(), .level = Level::Step});
  }
  return finished(std::move(loop), prepared, /*is_backward=*/false);
}

Backward backward_loop(const Prepared& prepared, const Given& given) {
  Backward backward = differentiate(prepared.loop, prepared.wanted, given, prepared.tape);
  backward.loop = after("differentiate", std::move(backward.loop));
  backward.loop = run_optional(shape_totals, "shape_totals", backward.loop);
  backward.loop = finished(backward.loop, prepared, /*is_backward=*/true);
  return backward;
}

Loop device_loop(const Loop& loop) {
  return after("stage_reductions",
               stage_reductions(after("gather_scatters", gather_scatters(loop))));
}

}  // namespace loopfuse
