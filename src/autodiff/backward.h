#pragma once

#include "autodiff/activity.h"

namespace loopfuse {

/// The backward of a loop: another loop, run from the last step to the first.
///
/// Its inputs are those of the forward loop, then one gradient per forward output, then the
/// tape. Its outputs are the gradients of `differentiated`.
struct Backward {
  Loop loop;
  std::vector<int> differentiated;  // positions among the forward inputs
};

/// Chooses the per-step values of `forward` to keep for any backward that wants these inputs.
std::vector<Id> choose_tape(const Loop& forward, const PortSet& wanted);

/// Outputs that are not `given` have no gradient at all. That differs from a zero gradient,
/// which an infinite derivative would turn into NaN.
Backward differentiate(const Loop& forward, const PortSet& wanted, const PortSet& given,
                       const std::vector<Id>& tape);

}  // namespace loopfuse
