#include "ode/field.h"

#include <algorithm>
#include <map>

#include "autodiff/backward.h"
#include "ir/error.h"
#include "passes/simplify.h"
#include "passes/split_rows.h"

namespace loopfuse::ode {
namespace {

/// Copies the live nodes of `source` into `graph`, except those that `copies` already maps.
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
      node.attributes.push_back(serial);  // each stage has a custom backward of its own
    }
    copies[id] = build(graph, std::move(node));
  }
}

Values call(const Loop& body, const Values& arguments) {
  std::map<Id, Value> copies;
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    copies[body.inputs[i].node] = arguments.at(i);
  }
  copy_nodes(body, arguments[0].graph(), copies);
  Values results;
  for (const Port& port : body.outputs) {
    results.push_back(copies.at(port.node));
  }
  return results;
}

Value add_like(Loop& loop, const Loop& source, const Port& port, Level level) {
  const Node& node = source.graph[port.node];
  loop.graph.set_origin(node.origin);
  const Value input = loop.add_input(node.dtype, node.shape, level, port.row_axis);
  loop.graph.set_origin({});
  return input;
}

void add_results(Loop& loop, const Values& results) {
  for (const Value& result : results) {
    loop.outputs.push_back({.node = result.id(), .level = Level::Step});
  }
}

const Carry& carry_from(const Loop& step, int input) {
  const auto found = std::ranges::find(step.carries, step.inputs.at(input).node, &Carry::initial);
  expect(found != step.carries.end(), "an argument of a field is not carried");
  return *found;
}

/// Maps the inputs, then one gradient per result, to the gradients of the `wanted` inputs.
Backward pullback(const Loop& body, const PortSet& wanted) {
  // With every input read per step, no gradient is summed over steps.
  Loop pointwise;
  Values inputs;
  for (const Port& port : body.inputs) {
    inputs.push_back(add_like(pointwise, body, port, Level::Step));
  }
  add_results(pointwise, call(body, inputs));
  Backward backward = differentiate(pointwise, wanted, PortSet(body.outputs.size(), true), {});
  backward.loop = simplify(backward.loop);
  return backward;
}

}  // namespace

Field make_field(const Loop& step, const std::vector<int>& arguments,
                 const std::vector<int>& results, bool per_row) {
  std::vector<int> batched(arguments.begin() + 1, arguments.end());
  Loop source = per_row ? split_first_axis(step, batched) : step;
  source.outputs.clear();

  Field field{.states = count_of(batched), .per_row = per_row};
  std::map<Id, Value> copies;
  for (const int input : arguments) {
    const Carry& carry = carry_from(source, input);
    copies[carry.state] = add_like(field.body, source, source.inputs[input], Level::Step);
    copies[carry.initial] = copies[carry.state];
  }
  for (const Port& port : source.inputs) {
    if (!copies.contains(port.node)) {
      copies[port.node] = add_like(field.body, source, port, port.level);
    }
  }
  copy_nodes(source, field.body.graph, copies);
  for (const int input : results) {
    add_results(field.body, {copies.at(carry_from(source, input).next)});
  }
  return field;
}

Field adjoint_field(const Field& field, const PortSet& wanted) {
  const Loop& body = field.body;
  const int count = field.states;
  Field adjoint;
  Values arguments;  // of the field
  Values cotangents;
  for (const Port& port : std::span(body.inputs).first(1 + count)) {
    arguments.push_back(add_like(adjoint.body, body, port, Level::Step));
  }
  for (const Port& port : field.state_ports()) {
    cotangents.push_back(-add_like(adjoint.body, body, port, Level::Step));
  }

  // The input that each further state is the gradient of.
  std::vector<int> sources(count);
  std::iota(sources.begin(), sources.end(), 1);
  sources.push_back(0);
  PortSet differentiated(1 + count, true);
  for (const bool is_wanted : wanted) {
    if (is_wanted) {
      sources.push_back(count_of(differentiated));
    }
    differentiated.push_back(is_wanted);
  }
  for (const int source : std::span(sources).subspan(count)) {
    adjoint.body.add_input(field.dtype(), body.graph[body.inputs.at(source).node].shape,
                           Level::Step);
  }
  adjoint.states = count_of(adjoint.body.inputs) - 1;
  for (const Port& port : field.parameter_ports()) {
    arguments.push_back(add_like(adjoint.body, body, port, port.level));
  }

  add_results(adjoint.body, call(simplify(body), arguments));
  const Backward backward = pullback(body, differentiated);
  arguments.insert(arguments.end(), cotangents.begin(), cotangents.end());
  const Values found = call(backward.loop, arguments);
  Values gradients;
  for (const Value& argument : arguments) {
    gradients.push_back(full_like(argument, 0));
  }
  for (size_t i = 0; i < found.size(); ++i) {
    gradients[backward.differentiated[i]] = found[i];
  }
  for (const int source : sources) {
    add_results(adjoint.body, {cast(gradients[source], field.dtype())});
  }
  return adjoint;
}

BoundField::BoundField(const Field& field, Loop& loop, Value direction)
    : field_(field), direction_(cast(direction, field.dtype())) {
  for (const Port& port : field.parameter_ports()) {
    parameters_.push_back(add_like(loop, field.body, port, port.level));
  }
}

Values BoundField::operator()(Value time, const Values& states) const {
  Values arguments{cast(time, field_.dtype()) * direction_};
  arguments.insert(arguments.end(), states.begin(), states.end());
  arguments.insert(arguments.end(), parameters_.begin(), parameters_.end());
  return call(field_.body, arguments);
}

}  // namespace loopfuse::ode
