#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/resources.h"

namespace loopfuse::events {

/// The entries of a matrix of shape (inputs + neurons, neurons), in row-major order.
struct Connections {
  int64_t inputs = 0;
  int64_t neurons = 0;
  int64_t numbers = 1;                      // that each synapse carries
  std::span<const double> weights = {};     // (entries, numbers)
  std::span<const double> delays = {};      // empty if there are none
  std::span<const int64_t> positions = {};  // in the flattened matrix; empty if it is dense
};

/// Its weights follow it in memory, so that an arrival touches one place.
struct Synapse {
  double delay;
  int target;
  int entry;  // its place in Connections

  [[nodiscard]] const double* weights() const { return reinterpret_cast<const double*>(this + 1); }
};

/// The synapses of each input and then each neuron, by delay and then by target.
class Network {
 public:
  /// Throws std::invalid_argument for a weight that is not finite, or a negative or NaN delay.
  Network(const Connections& connections, const Threads& threads);

  [[nodiscard]] int synapses() const { return starts.back(); }
  /// Also valid for the end of the list, so that any synapse's neighbours can be prefetched.
  [[nodiscard]] const Synapse* synapse(int index) const {
    return reinterpret_cast<const Synapse*>(records_.get() + index * record_bytes_);
  }

  int inputs;
  int neurons;
  int numbers;
  std::vector<int> starts;

 private:
  int64_t record_bytes_;
  std::unique_ptr<std::byte[]> records_;
};

}  // namespace loopfuse::events
