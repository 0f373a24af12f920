#pragma once

#include <optional>

#include "ir/loop.h"

namespace loopfuse::events {

/// The order of the tensors in a recorded neuron.
///
/// Its inputs are the states, an arriving weight, and the parameters. Its outputs are the rate of
/// each state, the state after an arrival, and then for the threshold and each switch its
/// condition and the state after it acts.
struct Signature {
  int states = 0;
  int conditions = 0;
  int64_t neurons = 0;
  /// The states held during a refractory period, which is then the last parameter.
  std::optional<std::vector<int>> held = {};
};

using Ids = std::vector<Id>;

/// One neuron's methods, as functions of float64 scalars in one graph.
struct Model {
  Loop loop;  // has no outputs; its inputs are the states, the weight and the parameters
  int states = 0;
  Ids rates = {};
  Ids arrival = {};
  Ids conditions = {};
  std::vector<Ids> actions = {};

  [[nodiscard]] Id state(int index) const { return loop.inputs[index].node; }
  [[nodiscard]] int parameters() const { return count_of(loop.inputs) - states - 1; }
};

/// A refractory period adds these states: a countdown that starts at zero, and a flag likewise.
inline constexpr int kRefractoryStates = 2;

/// Throws Unsupported if neurons read each other's values, or a state is detached.
Model build_model(const Loop& recorded, const Signature& signature);

}  // namespace loopfuse::events
