#include "passes/sink_slices.h"

#include <compare>
#include <map>
#include <set>

namespace loopfuse {
namespace {

constexpr size_t kMostParts = 8;  // twice an LSTM's gates; each part repeats the code

struct Section {
  int axis;
  int64_t start;
  int64_t count;

  auto operator<=>(const Section&) const = default;
};

/// How a value is used.
struct Uses {
  std::set<Section> parts;
  bool whole = false;
};

/// Whether the parts make up the node with no overlap, and each fills its vectors well.
bool divides_well(const Node& node, const std::set<Section>& parts) {
  if (parts.empty() || parts.size() > kMostParts) {
    return false;
  }
  const int axis = parts.begin()->axis;
  int64_t end = 0;
  for (const Section& part : parts) {
    const int64_t run = part.count * element_count(std::span(node.shape).subspan(axis + 1));
    if (part.axis != axis || part.start != end || !fills_vectors(run)) {
      return false;
    }
    end += part.count;
  }
  return end == node.shape[axis];
}

/// The arithmetic that is only ever used in parts.
NodeSet find_divisible(const Loop& loop) {
  const Graph& graph = loop.graph;
  const NodeSet live = live_nodes(loop);
  std::vector<Uses> uses(graph.size());
  for (const Port& port : loop.outputs) {
    uses[port.node].whole = true;
  }
  for (const Carry& carry : loop.carries) {
    uses[carry.next].whole = true;
  }
  NodeSet divisible(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (!live[id]) {
      continue;
    }
    divisible[id] = node.kind() == OpKind::Elementwise && node.level == Level::Step &&
                    !uses[id].whole && divides_well(node, uses[id].parts);
    for (const Id operand : node.operands) {
      if (divisible[id]) {
        uses[operand].parts.insert(uses[id].parts.begin(), uses[id].parts.end());
      } else if (node.op == Op::Slice && node.attributes[2] == 1) {
        uses[operand].parts.insert({node.axis(), node.attributes[1], node.shape[node.axis()]});
      } else {
        uses[operand].whole = true;
      }
    }
  }
  return divisible;
}

Value part_of(Value whole, const Section& part) {
  if (whole.op() != Op::Broadcast) {
    return slice(whole, part.axis, part.start, part.count);
  }
  const Value source = whole.operand(0);
  Shape shape = whole.shape();
  shape[part.axis] = part.count;
  return broadcast(source.size(part.axis) == 1 ? source : part_of(source, part), shape);
}

class Divider {
 public:
  void allow(Id id) { divisible_.insert(id); }
  [[nodiscard]] bool allows(Id id) const { return divisible_.contains(id); }

  Value divide(Value whole, const Section& part) {
    if (!allows(whole.id())) {
      return part_of(whole, part);
    }
    Value& result = made_[{whole.id(), part}];
    if (!result) {
      Node node = whole.node();
      node.shape[part.axis] = part.count;
      for (Id& operand : node.operands) {
        operand = divide({whole.graph(), operand}, part).id();
      }
      result = build(whole.graph(), std::move(node));
    }
    return result;
  }

 private:
  std::set<Id> divisible_;
  std::map<std::pair<Id, Section>, Value> made_;
};

}  // namespace

Loop sink_slices(const Loop& loop) {
  const NodeSet divisible = find_divisible(loop);
  Divider divider;
  return remove_dead_nodes(rewrite(loop, [&](Graph& graph, Node& node, Id id) {
    if (divisible[id]) {
      const Value whole = build(graph, node);
      divider.allow(whole.id());
      return whole;
    }
    if (node.op != Op::Slice || !divisible[loop.graph[id].operands[0]]) {
      return Value();
    }
    const Section part{node.axis(), node.attributes[1], node.shape[node.axis()]};
    const Value result = divider.divide({graph, node.operands[0]}, part);
    graph.rename(result.id(), node.origin.name);
    return result;
  }));
}

}  // namespace loopfuse
