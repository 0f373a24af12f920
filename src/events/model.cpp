#include "events/model.h"

#include <algorithm>

#include "events/branches.h"
#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

constexpr int kMostConditions = 32;  // the bits of lf::Risen

Value as_number(Value x) { return cast(x, DType::Float64); }

Value as_type(Value x, DType dtype) {
  if (dtype == DType::Int64 && x.dtype() != DType::Bool) {
    return trunc(x);
  }
  return cast(x, dtype == DType::Bool ? dtype : DType::Float64);
}

[[noreturn]] void refuse(const Node& node, std::string_view reason) {
  throw Unsupported(text("line {}: {}", node.origin.line, reason));
}

/// What `node` computes for one neuron. Integers and floats all become float64.
Value for_one_neuron(Graph& graph, const Node& node, Values operands) {
  switch (node.op) {
    case Op::Constant:
      return constant(graph, node.number, node.dtype == DType::Bool ? node.dtype : DType::Float64);
    case Op::Reshape:
    case Op::Broadcast:
    case Op::TangentOf:
    case Op::Detach:  // only ever part of a composite, such as `//`, whose jumps need gradients
      return operands[0];
    case Op::Cotangent:
      if (node.attributes[0] != kOfOwnRule) {
        refuse(node, "a custom autograd.Function is not supported in a neuron");
      }
      return constant(graph, 0, DType::Float64);
    case Op::Custom:  // one of our own, whose value has the same derivative but for edge cases
      return operands[0];
    case Op::Cast:
      return as_type(operands[0], node.dtype);
    case Op::And:
    case Op::Or:
    case Op::Not:
      if (node.dtype != DType::Bool) {
        refuse(node, "bit operations on integers are not supported in a neuron");
      }
      return elementwise(node.op, {operands.begin(), operands.end()});
    case Op::Where:
      return as_type(where(operands[0], as_number(operands[1]), as_number(operands[2])),
                     node.dtype);
    default:
      break;
  }
  if (node.kind() != OpKind::Elementwise || info(node.op).spelling.empty()) {
    refuse(node, text("`{}` is not elementwise, but each neuron may read only its own values",
                      info(node.op).name));
  }
  std::ranges::transform(operands, operands.begin(), as_number);
  return as_type(elementwise(node.op, {operands.begin(), operands.end()}), node.dtype);
}

std::vector<int> first_read_by_threshold(const Model& model) {
  const NodeSet read = needed_nodes(model.function({model.conditions[0]}));
  for (int state = 0; state < count_of(model.states); ++state) {
    if (read[model.states[state]]) {
      return {state};
    }
  }
  return {};
}

/// While the flag is set, held states stand still and the threshold cannot rise. One more switch
/// clears it when the countdown reaches zero.
void add_refractory_period(Model& model, const std::vector<int>& held) {
  Loop& loop = model.loop;
  loop.graph.set_origin({});
  const int countdown_place = count_of(model.states);
  const int flag_place = countdown_place + 1;
  const Value countdown = model.add_state("countdown");
  const Value flag = model.add_state("refractory");
  const Value resting = flag > 0;

  for (const int state : held) {
    model.rates.at(state) = where(resting, 0, loop.value(model.rates[state])).id();
    const Value old = loop.value(model.states[state]);
    model.arrival[state] = where(resting, old, loop.value(model.arrival[state])).id();
  }
  model.rates[countdown_place] = flag.id();
  model.conditions[0] = where(resting, -1, loop.value(model.conditions[0])).id();
  model.actions[0][countdown_place] = (-loop.value(model.parameters.back())).id();
  model.actions[0][flag_place] = full_like(flag, 1).id();

  Ids& release = model.add_switch(where(resting, countdown, -1));
  release[countdown_place] = release[flag_place] = full_like(flag, 0).id();
}

Model reduce_to_one_neuron(const Loop& recorded, const Signature& signature) {
  Model model{.loop = {}};
  Loop& loop = model.loop;
  Values scalars(recorded.graph.size());
  for (int i = 0; i < count_of(recorded.inputs); ++i) {
    const Node& node = recorded.graph[recorded.inputs[i].node];
    loop.graph.set_origin(node.origin);
    const Value input = loop.add_input(DType::Float64, {}, Level::Step);
    scalars[recorded.inputs[i].node] = node.dtype == DType::Bool ? cast(input, node.dtype) : input;
    if (i == signature.states) {
      model.weight = input.id();
    } else {
      (i < signature.states ? model.states : model.parameters).push_back(input.id());
    }
  }
  for (Id id = 0; id < recorded.graph.size(); ++id) {
    const Node& node = recorded.graph[id];
    if (node.op == Op::Input) {
      continue;
    }
    Values operands;
    for (const Id operand : node.operands) {
      operands.push_back(scalars[operand]);
    }
    loop.graph.set_origin(node.origin);
    scalars[id] = for_one_neuron(loop.graph, node, operands);
    if (node.elements() != 1 && node.elements() != signature.neurons) {
      refuse(node, text("a value has shape ({}), not one element per neuron", join(node.shape)));
    }
  }

  int position = 0;
  const auto take = [&](int count) {
    Ids ids;
    for (int i = 0; i < count; ++i) {
      ids.push_back(as_number(scalars[recorded.outputs.at(position++).node]).id());
    }
    return ids;
  };
  model.rates = take(signature.states);
  model.arrival = take(signature.states);
  for (int condition = 0; condition < signature.conditions; ++condition) {
    model.conditions.push_back(take(1)[0]);
    model.actions.push_back(take(signature.states));
  }
  return model;
}

}  // namespace

Value Model::add_state(const std::string& name) {
  const Value state = loop.add_input(DType::Float64, {}, Level::Step);
  loop.graph.rename(state.id(), name);
  states.push_back(state.id());
  rates.push_back(full_like(state, 0).id());
  arrival.push_back(state.id());
  for (Ids& action : actions) {
    action.push_back(state.id());
  }
  return state;
}

Ids& Model::add_switch(Value condition) {
  conditions.push_back(condition.id());
  return actions.emplace_back(states);
}

std::vector<int> Model::moving_states() const {
  std::vector<int> moving;
  for (int state = 0; state < count_of(states); ++state) {
    const Node& rate = loop.graph[rates[state]];
    if (rate.op != Op::Constant || rate.number != 0) {
      moving.push_back(state);
    }
  }
  return moving;
}

Loop Model::function(const Ids& outputs) const {
  Loop result = loop;
  for (const Id id : outputs) {
    result.outputs.push_back({.node = id, .level = Level::Step});
  }
  return result;
}

NodeSet needed_nodes(Loop function) {
  function.inputs.clear();
  return live_nodes(function);
}

Model build_model(const Loop& recorded, const Signature& signature) {
  Model model = reduce_to_one_neuron(recorded, signature);
  if (signature.is_refractory) {
    add_refractory_period(model, signature.held.value_or(first_read_by_threshold(model)));
  }
  // Last, since the kernel looks for branches and borders at the ends of their lists.
  model = freeze_branches(std::move(model));
  if (count_of(model.conditions) > kMostConditions) {
    throw Unsupported(
        text("a neuron may have at most {} switches and borders of branches", kMostConditions - 1));
  }
  return model;
}

}  // namespace loopfuse::events
