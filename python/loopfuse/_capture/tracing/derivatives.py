"""Lets a step take derivatives. PyTorch's autograd runs for real, and its calls are recorded.

For that, the stand-ins of inputs require gradients where their originals do. They lack the
originals' history, so planning checks that no derivative would have gone through it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse._capture.tracing.hints import Hints, RecordAgain
from loopfuse._errors import Line, Refusal
from loopfuse._plan.recording import tensors_in


class Derivative(NamedTuple):
    """A call of `autograd.grad` about an input of the step."""

    outputs: list[Tensor]
    target: int
    line: Line


@dataclass
class Derivatives:
    hints: Hints
    leaves: dict[int, Tensor] = field(default_factory=dict)  # of inputs, for their stand-ins' grads
    of_inputs: list[Derivative] = field(default_factory=list)
    marked: set[int] = field(default_factory=set)  # inputs on which it turned gradients on or off
    reads_flags: bool = False  # whether the step looked at a `requires_grad`
    _by_identity: dict[int, Tensor] = field(default_factory=dict)  # the leaf of each original

    def begin(self) -> None:
        if not self.hints.differentiates:
            self.hints.differentiates = True
            raise RecordAgain

    def begin_reading_flags(self) -> None:
        self.begin()
        self.reads_flags = True

    def stand_in(self, index: int, real: Tensor, data: Tensor) -> Tensor:
        """The stand-ins of one tensor share a leaf, at which their gradients add up."""
        if not (self.hints.differentiates and real.requires_grad):
            return data
        self.leaves[index] = self._by_identity.setdefault(id(real), data.requires_grad_())
        with torch.enable_grad():
            return self.leaves[index].clone()

    def mark(self, index: int | None, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        """`tensor.requires_grad_()`. `index` is None unless it is an input."""
        self.begin()
        if index is not None and tensor.requires_grad != requires_grad:
            if not requires_grad:
                raise Refusal("the step turns a tensor's gradient off", "use `detach()` instead")
            self.marked.add(index)
            self.leaves[index] = tensor
        return tensor.requires_grad_(requires_grad)

    def target(self, index: int | None, tensor: Any, outputs: Any, line: Line) -> Any:
        """What to ask autograd about in the place of `tensor`. `index` is as in `mark`."""
        if index not in self.leaves:
            return tensor
        assert index is not None
        self.of_inputs.append(Derivative(tensors_in(outputs), index, line))
        return self.leaves[index]
