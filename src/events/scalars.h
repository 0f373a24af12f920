#pragma once

#include "ir/loop.h"

namespace loopfuse::events {

/// What differs along an axis of a recorded tensor. Only data flow can tell, since a batch may
/// have as many rows as there are neurons, or a synapse as many numbers.
enum class Axis : uint8_t {
  Uniform,  // nothing
  Trials,
  Neurons,
  Numbers,  // one neuron has all of these: the parts of a complex value, or a synapse's numbers
};

/// A recorded tensor, as one neuron in one trial sees it.
struct Scalars {
  Shape shape = {};
  std::vector<Axis> axes = {};
  Values values = {};  // float64 or bool, in row-major order along the axes of Numbers

  /// The shape of `values`: one along every other axis.
  [[nodiscard]] Shape own_shape() const;
  [[nodiscard]] Value at(const Ints& position) const;
};

/// Builds in `graph` what one neuron computes of each node of `recorded`, given its `inputs`.
/// Throws Unsupported if neurons or trials read each other's values.
std::vector<Scalars> to_scalars(const Loop& recorded, const std::vector<Scalars>& inputs,
                                Graph& graph);

}  // namespace loopfuse::events
