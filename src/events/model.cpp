#include "events/model.h"

#include <algorithm>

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
      return operands[0];
    case Op::Cast:
      return as_type(operands[0], node.dtype);
    case Op::Detach:
      if (node.level == Level::Step) {
        refuse(node, "a state or weight is detached, which would make the gradients inexact");
      }
      return detach(operands[0]);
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

/// While the flag is set, held states stand still and the threshold cannot rise. One more switch
/// clears it when the countdown reaches zero.
void add_refractory_period(Model& model, const std::vector<int>& held) {
  Loop& loop = model.loop;
  loop.graph.set_origin({});
  const int first = model.states - kRefractoryStates;
  const Value countdown = loop.value(model.state(first));
  const Value flag = loop.value(model.state(first + 1));
  const Value period = loop.value(loop.inputs.back().node);
  const Value resting = flag > 0;
  const Id zero = full_like(flag, 0).id();

  for (const int state : held) {
    model.rates.at(state) = where(resting, 0, loop.value(model.rates[state])).id();
    const Value old = loop.value(model.state(state));
    model.arrival[state] = where(resting, old, loop.value(model.arrival[state])).id();
  }
  model.rates.insert(model.rates.end(), {flag.id(), zero});
  model.arrival.insert(model.arrival.end(), {countdown.id(), flag.id()});
  for (Ids& action : model.actions) {
    action.insert(action.end(), {countdown.id(), flag.id()});
  }
  model.conditions[0] = where(resting, -1, loop.value(model.conditions[0])).id();
  model.actions[0][first] = (-period).id();
  model.actions[0][first + 1] = full_like(flag, 1).id();

  model.conditions.push_back(where(resting, countdown, -1).id());
  Ids& release = model.actions.emplace_back(model.states, zero);
  for (int state = 0; state < first; ++state) {
    release[state] = model.state(state);
  }
}

}  // namespace

Model build_model(const Loop& recorded, const Signature& signature) {
  if (signature.conditions >= kMostConditions) {
    throw Unsupported(text("a neuron may have at most {} switches", kMostConditions - 2));
  }
  const int hidden = signature.held ? kRefractoryStates : 0;
  Model model{.loop = {}, .states = signature.states + hidden};
  Loop& loop = model.loop;
  Values scalars(recorded.graph.size());
  for (int i = 0; i < count_of(recorded.inputs); ++i) {
    for (int extra = 0; i == signature.states && extra < hidden; ++extra) {
      loop.graph.set_origin({.name = "refractory"});
      loop.add_input(DType::Float64, {}, Level::Step);
    }
    const Node& node = recorded.graph[recorded.inputs[i].node];
    loop.graph.set_origin(node.origin);
    const Value input = loop.add_input(DType::Float64, {}, Level::Step);
    scalars[recorded.inputs[i].node] = node.dtype == DType::Bool ? cast(input, node.dtype) : input;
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
  if (signature.held) {
    add_refractory_period(model, *signature.held);
  }
  return model;
}

}  // namespace loopfuse::events
