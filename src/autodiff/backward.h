#pragma once

#include "autodiff/activity.h"

namespace loopfuse {

/// Which outputs have a gradient. Having none differs from having a zero gradient, which an
/// infinite derivative would turn into NaN.
struct Given {
  Given(PortSet outputs, PortSet partial = {})  // NOLINT(*-explicit-*)
      : outputs(std::move(outputs)), partial(std::move(partial)) {
    this->partial.resize(this->outputs.size());
  }
  auto operator<=>(const Given&) const = default;

  PortSet outputs;
  PortSet partial;  // those that have one at some steps only
};

/// The backward of a loop: another loop, run from the last step to the first.
///
/// Its inputs are those of the forward loop; one gradient per forward output; for each partial
/// output, a flag per step that says whether it has a gradient; and the tape. Its outputs are the
/// gradients of `differentiated`, then for each of `flagged` whether any gradient reached it.
struct Backward {
  Loop loop;
  std::vector<int> differentiated;  // positions among the forward inputs
  std::vector<int> flagged;         // those of them that a gradient may not reach
};

/// Whether the backward will itself be differentiated, along with the values on its tape.
enum class Depth : uint8_t { Once, Again };

/// Chooses the per-step values of `forward` to keep for any backward that wants these inputs.
std::vector<Id> choose_tape(const Loop& forward, const PortSet& wanted, Depth depth = Depth::Once);

Backward differentiate(const Loop& forward, const PortSet& wanted, const Given& given,
                       const std::vector<Id>& tape, Depth depth = Depth::Once);

}  // namespace loopfuse
