#include "schedule/product_jobs.h"

#include "products/product.h"

namespace loopfuse {
namespace {

lf::Matrices matrices(const Access& access) {
  const Ints& strides = access.strides;
  return {access.slot, access.offset, strides.size() == 3 ? strides[0] : 0,
          strides[strides.size() - 2], strides.back()};
}

}  // namespace

lf::Matrices ProductJobs::operand(Id id) {
  return folded_.contains(id) ? folded_[id] : matrices(list_.in_memory(id));
}

lf::Product ProductJobs::describe(const Node& node, lf::ProductMode mode,
                                  const lf::Matrices& target) {
  return {.mode = mode,
          .element_bytes = static_cast<int>(size_of(node.dtype)),
          .batch = node.rank() == 3 ? node.shape[0] : 1,
          .m = node.shape[node.rank() - 2],
          .n = node.shape.back(),
          .k = graph_[node.operands[0]].shape.back(),
          .a = operand(node.operands[0]),
          .b = operand(node.operands[1]),
          .c = target};
}

void ProductJobs::add_product(Phase phase, const lf::Product& product, Id id) {
  const Node& node = graph_[id];
  ProductCall call{product, id};
  const bool packs = product.mode == lf::ProductMode::Pack;
  call.sized_offsets[0] = schedule_.accesses[node.operands[packs ? 1 : 0]].sized_offsets;
  if (product.mode != lf::ProductMode::Packed) {
    call.sized_offsets[1] = schedule_.accesses[node.operands[1]].sized_offsets;
  }
  list_.jobs.push_back({.phase = phase,
                        .work = call,
                        .reads = {product.a.array, product.b.array},
                        .writes = {product.c.array}});
  if (!packs) {
    list_.wait_for_conditions(list_.jobs.back(), id);
  }
}

/// Whether a row's own weight can be packed, or its own total summed over many steps at once.
bool ProductJobs::may_stack_by_row(Id product) const {
  const Node& node = graph_[product];
  const bool is_folded = folded_.contains(node.operands[0]) || folded_.contains(node.operands[1]);
  return folds_ && node.level == Level::Step && !is_folded;
}

void ProductJobs::add(Id id) {
  const Node& node = graph_[id];
  lf::Product product = describe(node, lf::ProductMode::Plain, matrices(list_.give_home(id)));
  const Id weight = node.operands[1];
  product.by_row = graph_[weight].level == Level::Row && may_stack_by_row(id);
  if (has_weight(graph_, node) || product.by_row) {
    if (!packed_.contains(weight)) {
      const int64_t elements =
          product.k * round_up(product.n, lf::kPackedRowBytes / product.element_bytes);
      const Node layout{.dtype = node.dtype, .shape = {product.batch, elements}};
      lf::Product pack = product;
      pack.mode = lf::ProductMode::Pack;
      pack.a = pack.b;
      pack.c = packed_[weight] = {
          list_.add_slot(product.by_row ? Storage::Row : Storage::Shared, layout), 0, elements, 0,
          0};
      add_product(product.by_row ? Phase::Begin : Phase::Setup, pack, id);
    }
    product.mode = lf::ProductMode::Packed;
    product.b = packed_[weight];
  }
  add_product(list_.phase_of(id), product, id);
}

/// An operand of a product, with its summed axis outermost and no gaps. It is copied if need be.
lf::Matrices ProductJobs::stacked(Phase phase, Id operand, int summed_axis, Level level) {
  const Node& node = graph_[operand];
  const Access& access = list_.in_memory(operand);
  const int free_axis = 2 * node.rank() - 3 - summed_axis;
  const int64_t row_elements = schedule_.slots[access.slot].elements;
  const int64_t terms = node.shape[summed_axis];
  if (node.level == level && (node.shape[free_axis] == 1 || access.strides[free_axis] == 1) &&
      (terms == 1 || access.strides[summed_axis] * terms == row_elements)) {
    return matrices(access);
  }
  Access copy{.slot = list_.add_slot(Storage::Row, node),
              .strides = Ints(node.rank(), node.shape[free_axis])};
  copy.strides[free_axis] = 1;
  copy.strides[summed_axis] = node.elements() / terms;
  list_.add_store(phase, {.value = operand, .target = copy});
  return matrices(copy);
}

void ProductJobs::add_stacked_term(Phase phase, Id id, const Access& total, Level level) {
  const Node& node = graph_[id];
  lf::Product product = describe(node, lf::ProductMode::Sum, matrices(total));
  product.a = stacked(phase, node.operands[0], node.rank() - 1, level);
  product.b = stacked(phase, node.operands[1], node.rank() - 2, level);
  add_product(phase, product, id);
}

void ProductJobs::add_onto(Phase phase, Id id, const lf::Matrices& target) {
  add_product(phase, describe(graph_[id], lf::ProductMode::Add, target), id);
  list_.jobs.back().reads.push_back(target.array);
}

void ProductJobs::add_term(Phase phase, Id id, const Access& total, Level level, bool is_shared) {
  const bool by_row = !is_shared && may_stack_by_row(id);
  const bool sums = is_shared || by_row;
  lf::Product product =
      describe(graph_[id], sums ? lf::ProductMode::Sum : lf::ProductMode::Add, matrices(total));
  product.by_row = by_row;
  const bool stacks = sums && level == Level::Step && product.k < kEnoughProductRows;
  add_product(stacks ? Phase::Behind : phase, product, id);
}

}  // namespace loopfuse
