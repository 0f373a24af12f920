#include "ode/field.h"

#include <algorithm>
#include <map>

#include "ir/error.h"
#include "passes/simplify.h"
#include "passes/split_rows.h"

namespace loopfuse::ode {
namespace {

Value add_like(Loop& loop, const Loop& source, const Port& port, Level level) {
  const Node& node = source.graph[port.node];
  loop.graph.set_origin(node.origin);
  const Value input = loop.add_input(node.dtype, node.shape, level, port.row_axis);
  loop.graph.set_origin({});
  return input;
}

const Carry& carry_from(const Loop& step, int input) {
  const auto found = std::ranges::find(step.carries, step.inputs.at(input).node, &Carry::initial);
  expect(found != step.carries.end(), "an argument of a field is not carried");
  return *found;
}

}  // namespace

Values Field::add_parameters(Loop& loop) const {
  Values parameters;
  for (const Port& port : parameter_ports()) {
    parameters.push_back(add_like(loop, body, port, port.level));
  }
  return parameters;
}

Field make_field(const Loop& step, const std::vector<int>& arguments,
                 const std::vector<int>& results, bool per_row, std::vector<int> part_axes) {
  std::vector<int> batched(arguments.begin() + 1, arguments.end());
  Loop source = per_row ? split_first_axis(step, batched) : step;
  source.outputs.clear();

  Field field{.states = count_of(batched), .per_row = per_row, .part_axes = std::move(part_axes)};
  std::map<Id, Value> copies;
  for (const int input : arguments) {
    const Carry& carry = carry_from(source, input);
    copies[carry.state] = add_like(field.body, source, source.inputs[input], Level::Step);
    copies[carry.initial] = copies[carry.state];
  }
  for (const int input : results) {
    const Carry& carry = carry_from(source, input);
    copies.try_emplace(carry.state);  // unless it is an argument too, nothing reads it
    copies.try_emplace(carry.initial);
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
  Field adjoint{.part_axes = joined(field.part_axes, field.part_axes)};
  Values arguments;  // of the field
  Values cotangents;
  for (const Port& port : std::span(body.inputs).first(1 + count)) {
    arguments.push_back(add_like(adjoint.body, body, port, Level::Step));
  }
  for (const Port& port : field.state_ports()) {
    cotangents.push_back(-add_like(adjoint.body, body, port, Level::Step));
  }
  adjoint.body.add_input(field.dtype(), {}, Level::Step);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) {
      const Shape& shape = body.graph[field.parameter_ports()[i].node].shape;
      adjoint.body.add_input(field.dtype(), shape, Level::Step);
    }
  }
  adjoint.states = count_of(adjoint.body.inputs) - 1;
  arguments = joined(arguments, field.add_parameters(adjoint.body));

  // With every argument moving, no gradient is summed over steps.
  const Loop pointwise = trace(std::bind_front(call, body), arguments, count_of(arguments));
  Values gradients =
      pull_back(pointwise, arguments, joined(PortSet(1 + count, true), wanted), cotangents);
  std::rotate(gradients.begin(), gradients.begin() + 1, gradients.begin() + 1 + count);
  for (Value& gradient : gradients) {
    gradient = cast(gradient, field.dtype());
  }
  add_results(adjoint.body, joined(call(body, arguments), gradients));
  adjoint.body = simplify(adjoint.body);
  return adjoint;
}

BoundField::BoundField(const Field& field, Loop& loop, Value direction)
    : field_(field),
      direction_(cast(direction, field.dtype())),
      parameters_(field.add_parameters(loop)) {}

Values BoundField::arguments(Value time, const Values& states) const {
  return joined(joined({cast(time, field_.dtype()) * direction_}, states), parameters_);
}

}  // namespace loopfuse::ode
