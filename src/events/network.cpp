#include "events/network.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>

#include "ir/text.h"

namespace loopfuse::events {
namespace {

void check_synapse(std::span<const double> weights, double delay, int64_t source, int64_t target) {
  for (const double weight : weights) {
    if (!std::isfinite(weight)) {
      throw std::invalid_argument(
          text("weights must be finite, but weight[{}, {}] holds {}", source, target, weight));
    }
  }
  if (!(delay >= 0)) {
    std::ostringstream digits;  // `text` would show a delay just below zero as -0.000000
    digits << delay;
    throw std::invalid_argument(
        text("delays must not be negative or NaN, but delay[{}, {}] is {}. Clamp learned delays at "
             "zero after each step of the optimizer",
             source, target, digits.str()));
  }
}

}  // namespace

Network::Network(const Connections& connections, const Threads& threads)
    : inputs(static_cast<int>(connections.inputs)),
      neurons(static_cast<int>(connections.neurons)),
      numbers(static_cast<int>(connections.numbers)),
      starts(inputs + neurons + 1),
      record_bytes_(static_cast<int64_t>(sizeof(Synapse) + numbers * sizeof(double))) {
  const int64_t count = std::ssize(connections.weights) / numbers;
  if (count > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("a network may have at most 2^31 - 1 synapses");
  }
  const auto weights_of = [&](int64_t entry) {
    return connections.weights.subspan(entry * numbers, numbers);
  };
  std::vector<Synapse> listed;
  listed.reserve(count);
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
    const double delay = connections.delays.empty() ? 0 : connections.delays[entry];
    check_synapse(weights_of(entry), delay, source, target);
    listed.push_back({delay, static_cast<int>(target), entry});
    ++starts[source + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  if (!connections.delays.empty()) {
    threads.for_each(inputs + neurons, [&](int64_t row) {
      std::sort(listed.begin() + starts[row], listed.begin() + starts[row + 1],
                [](const Synapse& a, const Synapse& b) {
                  return a.delay < b.delay || (a.delay == b.delay && a.target < b.target);
                });
    });
  }
  records_ = std::make_unique_for_overwrite<std::byte[]>(count * record_bytes_);
  for (int index = 0; index < count; ++index) {
    auto* const placed = new (records_.get() + index * record_bytes_) Synapse(listed[index]);
    std::ranges::copy(weights_of(placed->entry), reinterpret_cast<double*>(placed + 1));
  }
}

}  // namespace loopfuse::events
