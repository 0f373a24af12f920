#include "events/network.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ir/text.h"

namespace loopfuse::events {

Network::Network(const Connections& connections, const Threads& threads)
    : inputs(static_cast<int>(connections.inputs)),
      neurons(static_cast<int>(connections.neurons)),
      starts(inputs + neurons + 1) {
  const int64_t count = std::ssize(connections.weights);
  if (count > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("a network may have at most 2^31 - 1 synapses");
  }
  synapses.reserve(count);
  int64_t source = 0;
  for (int entry = 0; entry < count; ++entry) {
    const int64_t position = connections.positions.empty() ? entry : connections.positions[entry];
    while (position >= (source + 1) * neurons) {
      ++source;
    }
    const int64_t target = position - source * neurons;
    if (target < 0 || source >= inputs + neurons) {
      throw std::invalid_argument("the indices of the sparse weight are unsorted or out of range");
    }
    const double weight = connections.weights[entry];
    const double delay = connections.delays.empty() ? 0 : connections.delays[entry];
    if (!std::isfinite(weight)) {
      throw std::invalid_argument(
          text("weights must be finite, but weight[{}, {}] is {}", source, target, weight));
    }
    if (!(delay >= 0)) {
      throw std::invalid_argument(text(
          "delays must not be negative or NaN, but delay[{}, {}] is {}", source, target, delay));
    }
    synapses.push_back({delay, weight, static_cast<int>(target), entry});
    ++starts[source + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  if (!connections.delays.empty()) {
    threads.for_each(inputs + neurons, [&](int64_t row) {
      std::sort(synapses.begin() + starts[row], synapses.begin() + starts[row + 1],
                [](const Synapse& a, const Synapse& b) {
                  return a.delay < b.delay || (a.delay == b.delay && a.target < b.target);
                });
    });
  }
}

}  // namespace loopfuse::events
