#include "ode/function.h"

#include "autodiff/backward.h"
#include "autodiff/forward.h"
#include "autodiff/obstacles.h"
#include "ir/error.h"
#include "ir/text.h"
#include "passes/map_members.h"

namespace loopfuse::ode {

void copy_nodes(const Loop& source, Graph& graph, std::map<Id, Value>& copies) {
  const NodeSet live = live_nodes(source);
  const int64_t serial = graph.size();
  for (Id id = 0; id < source.graph.size(); ++id) {
    if (!live[id] || copies.contains(id)) {
      continue;
    }
    Node node = source.graph[id];
    for (Id& operand : node.operands) {
      operand = copies.at(operand).id();
    }
    if (node.op == Op::Cotangent) {
      node.attributes.push_back(serial);  // each copy has a custom backward of its own
    }
    copies[id] = build(graph, std::move(node));
  }
}

void add_results(Loop& function, const Values& results) {
  for (const Value& result : results) {
    function.outputs.push_back({.node = result.id(), .level = Level::Step});
  }
}

Values call(const Loop& function, const Values& arguments) {
  std::map<Id, Value> copies;
  for (size_t i = 0; i < function.inputs.size(); ++i) {
    copies[function.inputs[i].node] = arguments.at(i);
  }
  copy_nodes(function, arguments[0].graph(), copies);
  Values results;
  for (const Port& port : function.outputs) {
    results.push_back(copies.at(port.node));
  }
  return results;
}

Loop trace(const Formula& formula, const Values& arguments, int moving) {
  Loop function;
  Values inputs;
  for (const Value& argument : arguments) {
    const Level level = count_of(inputs) < moving ? Level::Step : Level::Shared;
    inputs.push_back(function.add_input(argument.dtype(), argument.shape(), level));
  }
  add_results(function, formula(inputs));
  return remove_dead_nodes(function);
}

Values pull_back(const Loop& function, const Values& arguments, const PortSet& wanted,
                 const Values& cotangents) {
  const Backward backward =
      differentiate(function, wanted, PortSet(cotangents.size(), true), {}, Depth::Again);
  const Values found = call(backward.loop, joined(arguments, cotangents));
  std::map<int, Value> by_argument;
  for (size_t i = 0; i < backward.differentiated.size(); ++i) {
    by_argument[backward.differentiated[i]] = found[i];
  }
  Values gradients;
  for (int i = 0; i < count_of(wanted); ++i) {
    if (wanted[i]) {
      gradients.push_back(by_argument.contains(i) ? by_argument[i] : full_like(arguments[i], 0));
    }
  }
  return gradients;
}

Values push_forward(const Loop& function, const Values& arguments, const Values& tangents,
                    int64_t members) {
  PortSet moving(arguments.size());
  Values given = arguments;
  for (size_t i = 0; i < tangents.size(); ++i) {
    moving[i] = static_cast<bool>(tangents[i]);
    if (tangents[i]) {
      given.push_back(tangents[i]);
    }
  }
  TangentLoop derived = with_tangents(function, moving);
  if (members > 0) {
    PortSet are_tangents(arguments.size(), false);
    are_tangents.resize(given.size(), true);
    derived.loop = map_members(derived.loop, are_tangents, members).loop;
  }
  const Values found = call(derived.loop, given);
  auto next = found.begin() + count_of(function.outputs);
  Values results;
  for (size_t i = 0; i < function.outputs.size(); ++i) {
    const Value tangent = derived.outputs[i] ? *next++ : full_like(found[i], 0);
    results.push_back(members > 0 ? broadcast(tangent, joined({members}, found[i].shape()))
                                  : tangent);
  }
  return results;
}

void require_smooth(const Loop& function, std::string_view name) {
  std::string obstacle = obstacle_to_transforms(function);
  if (obstacle.empty() && has_opaque_backward(function)) {
    obstacle = "a custom Function whose backward cannot be differentiated in a kernel";
  }
  if (!obstacle.empty()) {
    throw Unsupported(text("this method differentiates {}, which has {}", name, obstacle));
  }
}

}  // namespace loopfuse::ode
