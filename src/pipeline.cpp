#include "pipeline.h"

#include "passes/shape_products.h"
#include "passes/simplify.h"
#include "passes/sink_slices.h"
#include "passes/split_rows.h"

namespace loopfuse {
namespace {

Loop checked(Loop loop, [[maybe_unused]] std::string_view pass) {
#ifdef LOOPFUSE_VERIFY_PASSES
  verify(loop, pass);
#endif
  return loop;
}

}  // namespace

Prepared prepare(const Loop& lowered, const PortSet& wanted, int64_t given_rows) {
  verify(lowered, "lowering");
  // Before autodiff, because the gradient of a weight is a sum over rows.
  auto [loop, rows] = given_rows > 0 ? RowSplit{remove_dead_nodes(lowered), given_rows}
                                     : split_rows(remove_dead_nodes(lowered), wanted);
  loop = checked(std::move(loop), "split_rows");
  // Before autodiff, so that gradients inherit the shapes.
  loop = checked(shape_products(loop), "shape_products");
  loop = checked(sink_slices(loop), "sink_slices");
  std::vector<Id> tape = choose_tape(loop, wanted);
  return {std::move(loop), rows, wanted, std::move(tape)};
}

Loop forward_loop(const Prepared& prepared) {
  Loop loop = prepared.loop;
  for (const Id id : prepared.tape) {
    loop.outputs.push_back({.node = id, .level = Level::Step});
  }
  return checked(simplify(loop), "simplify");
}

Backward backward_loop(const Prepared& prepared, const PortSet& given) {
  Backward backward = differentiate(prepared.loop, prepared.wanted, given, prepared.tape);
  backward.loop = checked(std::move(backward.loop), "differentiate");
  backward.loop = checked(shape_totals(backward.loop), "shape_totals");
  backward.loop = checked(simplify(backward.loop), "simplify");
  return backward;
}

}  // namespace loopfuse
