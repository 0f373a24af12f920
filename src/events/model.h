#pragma once

#include <optional>

#include "ir/loop.h"

namespace loopfuse::events {

/// The order of the tensors in a recorded neuron.
///
/// Its inputs are the states, of shape (neurons); an arriving weight, (neurons) or (neurons,
/// numbers); and the parameters, which broadcast to (trials, neurons). Its outputs are the rate of
/// each state, the state after an arrival, and then for the threshold and each switch its
/// condition and the state after it acts.
struct Signature {
  int states = 0;
  int conditions = 0;
  /// For each input. Lowering has put an axis for the two parts in front of those that are.
  std::vector<bool> is_complex = {};
  /// Whether there is a refractory period, which is then the last parameter.
  bool is_refractory = false;
  /// The states that stand still during it. By default, the first that the threshold reads.
  std::optional<std::vector<int>> held = {};
};

using Ids = std::vector<Id>;

/// One neuron's methods, as functions of float64 scalars in one graph. A complex input is two of
/// them, and all the real parts of a synapse's numbers come before the imaginary ones.
struct Model {
  Loop loop;  // has no outputs; its inputs are the states, the weights and the parameters
  Ids states = {};
  Ids weights = {};
  Ids parameters = {};
  Ids rates = {};
  Ids arrival = {};
  Ids conditions = {};
  std::vector<Ids> actions = {};
  /// The last states are branches, which take these values after every event.
  Ids branches = {};
  /// The last conditions, this many, rise when a branch is out of date.
  int borders = 0;

  /// Adds a state that starts at zero, and that nothing changes yet.
  Value add_state(const std::string& name);
  /// Adds a condition, and returns its action, which changes nothing yet.
  Ids& add_switch(Value condition);

  /// The positions of the states that change between events.
  [[nodiscard]] std::vector<int> moving_states() const;
  [[nodiscard]] Loop function(const Ids& outputs) const;
};

/// Unlike `live_nodes`, leaves out the inputs that nothing reads.
NodeSet needed_nodes(Loop function);

/// Throws Unsupported if neurons read each other's values.
Model build_model(const Loop& recorded, const Signature& signature);

}  // namespace loopfuse::events
