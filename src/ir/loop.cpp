#include "ir/loop.h"

#include <algorithm>

#include "ir/text.h"

namespace loopfuse {

Value Loop::add_input(DType dtype, Shape shape, Level level, int row_axis) {
  const Id id = graph.add({.op = Op::Input,
                           .dtype = dtype,
                           .shape = std::move(shape),
                           .attributes = {count_of(inputs)},
                           .level = level});
  inputs.push_back({id, level, row_axis});
  return value(id);
}

Value Loop::add_carry(Value initial) {
  // A backward loop starts in the graph of its forward loop, so the position alone is not unique.
  const Id id = graph.add({.op = Op::State,
                           .dtype = initial.dtype(),
                           .shape = initial.shape(),
                           .attributes = {count_of(carries), count_of(inputs)},
                           .level = Level::Step});
  carries.push_back({.state = id, .initial = initial.id(), .next = id});
  return value(id);
}

Value Loop::final_value(int carry) {
  Node node = graph[carries.at(carry).state];
  node.op = Op::Final;
  node.level = Level::Row;
  return value(graph.add(std::move(node)));
}

CustomParts::CustomParts(const Node& node)
    : validity(static_cast<Validity>(node.attributes[3])),
      inputs(std::span(node.operands).subspan(1, node.attributes[0])),
      cotangents(std::span(node.operands).subspan(1 + inputs.size(), node.attributes[1])),
      gradients(cotangents.end(), inputs.size()) {
  if (const std::span<const Id> rest(gradients.end(), std::span(node.operands).end());
      !rest.empty()) {
    input_tangents = rest.first(inputs.size());
    tangent = rest.back();
  }
}

HostParts::HostParts(const Node& node)
    : call(static_cast<int>(node.attributes[0])),
      result(static_cast<int>(node.attributes[1])),
      arguments(std::span(node.attributes).subspan(kHeader, node.attributes[2])),
      gradients(std::span(node.attributes).subspan(kHeader + arguments.size())) {}

NodeSet live_nodes(const Loop& loop) {
  NodeSet live(loop.graph.size());
  for (const auto* ports : {&loop.inputs, &loop.outputs}) {
    for (const Port& port : *ports) {
      live[port.node] = true;
    }
  }
  for (const Carry& carry : loop.carries) {
    live[carry.state] = live[carry.initial] = live[carry.next] = true;
  }
  for (Id id = loop.graph.size() - 1; id >= 0; --id) {
    if (live[id]) {
      for (const Id operand : loop.graph[id].operands) {
        live[operand] = true;
      }
    }
  }
  return live;
}

bool has_host_calls_per_step(const Loop& loop) {
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (loop.graph[id].op == Op::Host && loop.graph[id].level == Level::Step) {
      return true;
    }
  }
  return false;
}

std::vector<Id> versions_of(const Graph& graph, const Carry& carry) {
  if (graph[carry.next].op != Op::Update) {
    return {};
  }
  std::vector<Id> versions{carry.next};
  while (versions.back() != carry.state) {
    versions.push_back(graph[versions.back()].operands.at(0));
  }
  return versions;
}

NodeSet history_nodes(const Loop& loop) {
  NodeSet histories(loop.graph.size());
  for (const Carry& carry : loop.carries) {
    for (const Id version : versions_of(loop.graph, carry)) {
      histories[version] = true;
    }
  }
  return histories;
}

std::vector<Id> stored_by(const Graph& graph, const Node& update) {
  std::vector<Id> chain{update.operands[1]};
  while (graph[chain.back()].op == Op::Reshape || graph[chain.back()].op == Op::Permute) {
    chain.push_back(graph[chain.back()].operands[0]);
  }
  return chain;
}

std::map<int, int> returned_histories(const Loop& loop) {
  std::map<int, int> outputs;
  for (int i = 0; i < count_of(loop.outputs); ++i) {
    const Node& result = loop.graph[loop.outputs[i].node];
    if (result.op != Op::Final) {
      continue;
    }
    const Carry& carry = loop.carries.at(result.attributes[0]);
    const Node& start = loop.graph[carry.initial];
    const Node& next = loop.graph[carry.next];
    // One that is added to, as the gradient of a history is, has no lasting entries.
    const bool is_assigned =
        next.op == Op::Update && static_cast<Combine>(next.attributes[0]) == Combine::Assign;
    if (start.op == Op::Input && is_assigned) {
      outputs[static_cast<int>(start.attributes[0])] = i;
    }
  }
  return outputs;
}

Users users_of(const Loop& loop, const NodeSet& live) {
  Users users(loop.graph.size());
  for (const Port& port : loop.outputs) {
    users[port.node].push_back(-1);
  }
  for (const Carry& carry : loop.carries) {
    users[carry.next].push_back(-1);
    users[carry.initial].push_back(-1);
  }
  for (Id id = 0; id < count_of(live); ++id) {
    for (const Id operand : loop.graph[id].operands) {
      if (live[id]) {
        users[operand].push_back(id);
      }
    }
  }
  return users;
}

NodeSet downstream_of(const Graph& graph, const std::function<bool(Id)>& is_source) {
  NodeSet reached(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    reached[id] = is_source(id) ||
                  std::ranges::any_of(graph[id].operands, [&](Id x) -> bool { return reached[x]; });
  }
  return reached;
}

Loop rewrite(const Loop& loop, const RewriteRule& rule) {
  Loop result{.graph = {}, .inputs = loop.inputs, .carries = loop.carries, .outputs = loop.outputs};
  result.runs_backwards = loop.runs_backwards;
  result.graph.set_extents(loop.graph.extents());
  const NodeSet live = live_nodes(loop);
  std::vector<Id> renamed(loop.graph.size(), -1);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (!live[id]) {
      continue;
    }
    Node node = loop.graph[id];
    for (Id& operand : node.operands) {
      operand = renamed[operand];
    }
    result.graph.set_origin(node.origin);
    const Value replacement = rule(result.graph, node, id);
    renamed[id] = (replacement ? replacement : build(result.graph, std::move(node))).id();
  }
  result.graph.set_origin({});
  for (auto* ports : {&result.inputs, &result.outputs}) {
    for (Port& port : *ports) {
      port.node = renamed[port.node];
    }
  }
  for (Carry& carry : result.carries) {
    carry = {renamed[carry.state], renamed[carry.initial], renamed[carry.next]};
  }
  return result;
}

Loop remove_dead_nodes(const Loop& loop) {
  return rewrite(loop, [](Graph&, Node&, Id) { return Value(); });
}

NodeSet terms_of_totals(const Loop& loop) {
  const auto is_total = [&](Id user) { return user >= 0 && loop.graph[user].op == Op::Total; };
  NodeSet terms;
  for (const std::vector<Id>& users : users_of(loop, live_nodes(loop))) {
    terms.push_back(!users.empty() && std::ranges::all_of(users, is_total));
  }
  return terms;
}

void Substitution::replace(Id id, Value value) {
  values_[id] = value;
  first_ = std::min(first_, id);
}

Value Substitution::operator()(Id id) {
  if (id < first_) {
    return {*graph_, id};
  }
  if (!values_.contains(id)) {
    Node node = (*graph_)[id];
    for (Id& operand : node.operands) {
      operand = (*this)(operand).id();
    }
    values_[id] = build(*graph_, std::move(node));
  }
  return values_[id];
}

std::string print(const Loop& loop) {
  std::string listing;
  const NodeSet live = live_nodes(loop);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (!live[id]) {
      continue;
    }
    const Node& node = loop.graph[id];
    listing += text("%{}: {} {}[{}] = {}", id, name_of(node.level), name_of(node.dtype),
                    join(node.shape), info(node.op).name);
    for (const Id operand : node.operands) {
      listing += text(" %{}", operand);
    }
    if (node.op == Op::Constant) {
      listing += text(" {}", node.number);
    }
    if (!node.attributes.empty()) {
      listing += text(" <{}>", join(node.attributes));
    }
    listing += node.origin.name.empty() ? "\n" : text("  # {}\n", node.origin.name);
  }
  for (const Extent& extent : loop.graph.extents()) {
    listing += text("extent {}: %{}\n", extent.witness, loop.inputs[extent.input].node);
  }
  for (const Carry& carry : loop.carries) {
    listing += text("carry %{}: from %{}, then %{}\n", carry.state, carry.initial, carry.next);
  }
  for (const Port& port : loop.outputs) {
    listing += text("output per {}: %{}\n", name_of(port.level), port.node);
  }
  return listing;
}

}  // namespace loopfuse
