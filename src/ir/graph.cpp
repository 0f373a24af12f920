#include "ir/graph.h"

#include <algorithm>
#include <bit>

namespace loopfuse {

Id Graph::add(Node node) {
  if (node.kind() != OpKind::Leaf && node.op != Op::Total) {
    node.level = Level::Shared;
    for (const Id operand : node.operands) {
      node.level = std::max(node.level, nodes_[operand].level);
    }
  }
  if (!extents_.empty()) {
    // A value changes at least as often as its size, or the bound that it is checked against.
    const bool is_check = node.op == Op::CheckIndex;
    node.level = std::max({node.level, level_of(extents_, node.shape),
                           is_check ? level_of(extents_, node.attributes) : Level::Shared});
  }
  Key key{node.op,    node.operands,   node.dtype,
          node.shape, node.attributes, std::bit_cast<uint64_t>(node.number),
          node.level};
  const auto [entry, is_new] = known_.try_emplace(std::move(key), size());
  if (is_new) {
    if (node.origin.line == 0) {
      node.origin.line = origin_.line;
    }
    if (node.origin.name.empty()) {
      node.origin.name = origin_.name;
    }
    nodes_.push_back(std::move(node));
  }
  return entry->second;
}

}  // namespace loopfuse
