"""The steps at which a backward pass reaches each per-step tensor of a launch.

In eager, a list element that the loss leaves out has no gradient, and its step is never visited.
A block of all steps has zeros there instead, which an infinite derivative would turn into NaN. So
whatever takes some steps of a block notes which, and what made the block asks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse._plan.recording import CPU

_MOST_PASSES = 8  # through one graph at once, from several threads


class Reach:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._passes: dict[int, dict[int, Tensor]] = {}

    def _notes(self) -> dict[int, Tensor]:
        number = torch._C._current_graph_task_id()
        if number not in self._passes:
            self._passes = dict(list(self._passes.items())[1 - _MOST_PASSES :]) | {number: {}}
        return self._passes[number]

    def note(self, tensor: int, flags: Tensor) -> None:
        """`flags` has a bool for each step."""
        notes = self._notes()
        notes[tensor] = notes[tensor] | flags if tensor in notes else flags

    def note_steps(self, tensor: int, steps: Sequence[int]) -> None:
        flags = torch.zeros(self.steps, dtype=torch.bool, device=CPU)
        flags[torch.tensor(steps, dtype=torch.int64, device=CPU)] = True
        self.note(tensor, flags)

    def flags(self, tensor: int, gradient: Tensor | None = None) -> Tensor | None:
        """A bool for each step, or None if all are reached."""
        flags = self._notes().get(tensor) if self._passes else None
        if flags is None or flags.all():
            return None
        if gradient is None:
            return flags
        if torch._C._functorch.is_batchedtensor(
            gradient
        ) or torch._C._functorch.is_legacy_batchedtensor(gradient):
            return None
        # What takes the whole block notes nothing, but shows in the gradient.
        return flags.to(gradient.device) | gradient.detach().reshape(self.steps, -1).any(1)


class OnePassReach(Reach):
    """For a graph that is differentiated once. Notes may be made before that, and read after."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._passes = {0: {}}

    def _notes(self) -> dict[int, Tensor]:
        return self._passes[0]
