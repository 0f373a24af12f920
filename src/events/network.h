#pragma once

#include <span>
#include <vector>

#include "runtime/resources.h"

namespace loopfuse::events {

/// The entries of a matrix of shape (inputs + neurons, neurons), in row-major order.
struct Connections {
  int64_t inputs = 0;
  int64_t neurons = 0;
  std::span<const double> weights = {};
  std::span<const double> delays = {};      // empty if there are none
  std::span<const int64_t> positions = {};  // in the flattened matrix; empty if it is dense
};

struct Synapse {
  double delay;
  double weight;
  int target;
  int entry;  // its place in Connections
};

/// The synapses of each input and then each neuron, by delay and then by target.
struct Network {
  /// Throws std::invalid_argument for a weight that is not finite, or a negative or NaN delay.
  Network(const Connections& connections, const Threads& threads);

  int inputs;
  int neurons;
  std::vector<int> starts;
  std::vector<Synapse> synapses;
};

}  // namespace loopfuse::events
