#include "events/model.h"

#include <algorithm>

#include "events/branches.h"
#include "events/scalars.h"
#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

constexpr int kMostConditions = 32;  // the bits of lf::Risen

/// The positions among the model's states of each recorded state: two for a complex one.
std::vector<std::vector<int>> parts_of_states(const Signature& signature) {
  std::vector<std::vector<int>> parts(signature.states);
  int position = 0;
  for (int state = 0; state < signature.states; ++state) {
    parts[state].push_back(position++);
    if (signature.is_complex[state]) {
      parts[state].push_back(position++);
    }
  }
  return parts;
}

std::vector<int> held_states(const Model& model, const Signature& signature) {
  const std::vector<std::vector<int>> parts = parts_of_states(signature);
  if (signature.held) {
    std::vector<int> held;
    for (const int state : *signature.held) {
      held.insert(held.end(), parts.at(state).begin(), parts.at(state).end());
    }
    return held;
  }
  const NodeSet read = needed_nodes(model.function({model.conditions[0]}));
  for (const std::vector<int>& state : parts) {
    if (std::ranges::any_of(state, [&](int part) { return read[model.states[part]]; })) {
      return state;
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

std::vector<Axis> axes_of_input(const Shape& shape, bool is_complex, bool is_weight) {
  std::vector<Axis> axes(shape.size(), Axis::Numbers);
  const int first = is_complex ? 1 : 0;
  const int rank = count_of(shape) - first;
  if (rank == 2 && !is_weight) {
    axes[first] = Axis::Trials;
    axes[first + 1] = Axis::Neurons;
  } else if (rank > 0) {
    axes[first] = Axis::Neurons;
  }
  for (int i = 0; i < count_of(shape); ++i) {
    axes[i] = shape[i] == 1 ? Axis::Uniform : axes[i];
  }
  return axes;
}

std::vector<Scalars> add_inputs(Model& model, const Loop& recorded, const Signature& signature) {
  std::vector<Scalars> inputs;
  for (int i = 0; i < count_of(recorded.inputs); ++i) {
    const Node& node = recorded.graph[recorded.inputs[i].node];
    const bool is_weight = i == signature.states;
    Ids& others = i < signature.states ? model.states : model.parameters;
    Ids& ids = is_weight ? model.weights : others;
    Scalars input{.shape = node.shape,
                  .axes = axes_of_input(node.shape, signature.is_complex.at(i), is_weight)};
    model.loop.graph.set_origin(node.origin);
    for (int64_t left = element_count(input.own_shape()); left > 0; --left) {
      const Value value = model.loop.add_input(DType::Float64, {}, Level::Step);
      ids.push_back(value.id());
      input.values.push_back(node.dtype == DType::Bool ? cast(value, node.dtype) : value);
    }
    inputs.push_back(std::move(input));
  }
  return inputs;
}

/// Whether it broadcasts to (trials, neurons), with each axis in its place.
bool is_per_neuron(const Scalars& output, bool is_complex) {
  const int rank = count_of(output.axes);
  const bool has_trials = std::ranges::count(output.axes, Axis::Trials) > 0;
  for (int i = is_complex ? 1 : 0; i < rank; ++i) {
    const Axis axis = output.axes[i];
    const bool is_in_place = (axis == Axis::Neurons && (i == rank - 1 || !has_trials)) ||
                             (axis == Axis::Trials && i == rank - 2);
    if (axis != Axis::Uniform && !is_in_place) {
      return false;
    }
  }
  return true;
}

Model reduce_to_one_neuron(const Loop& recorded, const Signature& signature) {
  Model model{.loop = {}};
  const std::vector<Scalars> inputs = add_inputs(model, recorded, signature);
  const std::vector<Scalars> scalars = to_scalars(recorded, inputs, model.loop.graph);

  int position = 0;
  const auto take = [&](Ids& ids, bool is_complex) {
    const Id id = recorded.outputs.at(position++).node;
    const Scalars& output = scalars[id];
    if (!is_per_neuron(output, is_complex)) {
      const Shape shape(output.shape.begin() + (is_complex ? 1 : 0), output.shape.end());
      throw Unsupported(text("line {}: a result has shape ({}), not one element per neuron",
                             recorded.graph[id].origin.line, join(shape)));
    }
    ids.push_back(cast(output.values.front(), DType::Float64).id());
    if (is_complex) {
      ids.push_back(output.values.back().id());
    }
  };
  const auto take_states = [&] {
    Ids ids;
    for (int state = 0; state < signature.states; ++state) {
      take(ids, signature.is_complex[state]);
    }
    return ids;
  };
  model.rates = take_states();
  model.arrival = take_states();
  for (int condition = 0; condition < signature.conditions; ++condition) {
    take(model.conditions, false);
    model.actions.push_back(take_states());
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
    add_refractory_period(model, held_states(model, signature));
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
