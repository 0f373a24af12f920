"""Launches the loop that chooses its own steps, a batch of attempts at a time, until it is done."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import Method, smallest
from loopfuse._ode.dense import LONGEST_BATCH, Steps, batch_limit
from loopfuse._ode.system import System, float64, padded

Output, Status = _core.ode.Output, _core.ode.Status

FIRST_BATCH = 8
SHORTEST_TABLE = 4

_FAILURES = {
    Status.UNDERFLOW.value: (
        "the step size underflowed. The solution may blow up there, or the equation may be too "
        "stiff for this method and tolerance"
    ),
    Status.NOT_FINITE.value: "the next step is not finite (NaN or infinity)",
    Status.TOO_MANY_STEPS.value: "it took more than max_num_steps = {max_num_steps:.0f} steps",
}


@dataclass
class Attempts(Steps):
    """One that was rejected, or came after the end, is a step without width."""

    sides: Tensor  # (steps, lanes): where an accepted step's end was nudged to, and otherwise 0


def _marks(*tables: list[float]) -> Tensor:
    """Padded to a power of four, since their length is part of the kernel."""
    length = SHORTEST_TABLE
    while length < max(map(len, tables)):
        length *= 4
    return float64([table + [math.inf] * (length - len(table)) for table in tables])


def _build(field: Any, event: Any, *options: Any) -> _core.Loop:
    return _core.ode.search_loop(field, event and event.core, *options)


class Search:
    """Iterating over it runs the solve. Then `states` and `evaluations` are final."""

    def __init__(
        self,
        system: System,
        method: Method,
        states: Sequence[Tensor],
        times: Sequence[float],
        output: "_core.ode.Output",
        event: System | None = None,
        measured: int | None = None,
    ) -> None:
        """Only the first `measured` states count towards the error."""
        self.system, self.method, self.end = system, method, times[-1]
        self.states = self._slopes = states
        self.evaluations = 0
        self._lanes = list(range(max(system.rows, 1)))
        self._event_parameters = event.parameters if event else []
        self._limit = batch_limit(states) if output is Output.POLYNOMIALS else LONGEST_BATCH
        start = [times[0], method.first_step, Status.FRESH.value, 0, 0]
        self._progress = float64([start] * len(self._lanes))

        rtol, atol = smallest(method.rtol), smallest(method.atol)
        self._settings = float64([system.direction, self.end, *method.control.values(), rtol, atol])
        self._marks = _marks(
            [time * system.direction for time in method.step_t],
            [time * system.direction for time in method.jump_t],
            list(times[1:-1]) if method.limits_steps() else [],
        )
        tolerances = [*method.rtol, *method.atol]
        per_element = any(isinstance(tolerance, Tensor) for tolerance in tolerances) or (
            tolerances != [rtol] * len(states) + [atol] * len(states)
        )
        self._tolerances = [
            torch.as_tensor(tolerance, dtype=state.dtype, device="cpu").expand(state.shape)
            for tolerance, state in zip(tolerances, [*states, *states], strict=True)
            if per_element
        ]
        self._kernel = system.field.kernel(
            _build,
            event and event.field,
            method.tableau,
            output,
            method.cubic,
            method.perturb,
            measured or len(states),
            self._marks.shape[1],
            per_element,
        )

    def __iter__(self) -> Iterator[Attempts]:
        # Attempts beyond the end are wasted, and a model in training needs about as many as before.
        steps = (0 if self.system.rows else self._kernel.usual_steps) or FIRST_BATCH
        launched = 0
        while True:
            steps = min(steps, self._limit)
            yield self._launch(steps)
            launched += steps
            remaining = self._review()
            if not remaining:
                break
            steps = math.ceil(min(max(remaining.values()) + 1, max(launched, FIRST_BATCH)))
            if self.system.rows >= 2 * len(remaining):
                self._keep(list(remaining))
        self._kernel.usual_steps = self.evaluations // self.method.tableau.evaluations

    def _launch(self, steps: int) -> Attempts:
        count, before = len(self.states), self._progress
        inputs = [self._settings, self._marks, before, *self.states, *self._slopes]
        inputs += [*self._tolerances, *self.system.parameters, *self._event_parameters]
        with torch.no_grad():
            self._progress, *results = self._kernel(
                self.system.origin, inputs, steps, self.system.rows
            )
        self.states, self._slopes = results[:count], results[count : 2 * count]
        trace, *polynomials = results[2 * count :]
        reached, sides = trace.unbind(2)
        return Attempts(torch.cat([before[None, :, 0], reached]), polynomials, self._lanes, sides)

    def _review(self) -> dict[int, float]:
        """About how many more steps each unfinished lane needs, by its position."""
        remaining = {}
        rows = self._progress.tolist()[: len(self._lanes)]
        for position, (time, width, status, evaluations, _) in enumerate(rows):
            self.evaluations = max(self.evaluations, int(evaluations))
            if status in _FAILURES:
                row = f" in row {self._lanes[position]}" if self.system.rows else ""
                cause = _FAILURES[status].format(**self.method.control)
                raise RuntimeError(
                    f"{self.method.tableau.name} stopped at "
                    f"t = {time * self.system.direction + 0.0:.9g}{row}: {cause}"
                )
            if status != Status.FINISHED.value:
                width = min(width, self.method.control["max_step"])
                remaining[position] = (self.end - time) / width if width > 0 else math.inf
        return remaining

    def _keep(self, positions: list[int]) -> None:
        """Drop the finished rows, so that they cost nothing more."""
        chosen = padded(positions)
        self._lanes = [self._lanes[position] for position in positions]
        with torch.no_grad():
            self.system = self.system.select(chosen)
        self._progress = self._progress[chosen]
        self.states = [state[chosen] for state in self.states]
        self._slopes = [slope[chosen] for slope in self._slopes]
        self._tolerances = [tolerance[chosen] for tolerance in self._tolerances]
