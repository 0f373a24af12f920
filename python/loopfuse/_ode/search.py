"""Launches the loop that chooses its own steps, a batch of attempts at a time, until it is done."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import Method, smallest
from loopfuse._ode.dense import LONGEST_BATCH, DenseOutput, batch_limit
from loopfuse._ode.grid import GridLoop
from loopfuse._ode.reference import Scheme, polynomial_at
from loopfuse._solving.field import Field
from loopfuse._solving.solver_loop import SolverLoop
from loopfuse._solving.system import System, float64, padded

Output, Status = _core.ode.Output, _core.ode.Status

FIRST_BATCH = 8  # attempts in a first launch: few are wasted on a short solve
SHORTEST_TABLE = 4  # lengths quadruple from here, so that few of them need a kernel

_FRESH, _FINISHED, _NOT_FINITE = Status.FRESH.value, Status.FINISHED.value, Status.NOT_FINITE.value
_FAILURES = {
    Status.UNDERFLOW.value: "the step size underflowed. The solution may blow up there",
    _NOT_FINITE: "the next step is not finite (NaN or infinity)",
    Status.TOO_MANY_STEPS.value: "it took more than max_num_steps = {max_num_steps:.0f} steps",
}


@functools.lru_cache(maxsize=16)
def _marks(*tables: tuple[float, ...]) -> Tensor:
    """Padded to a power of four, since their length is part of the kernel."""
    length = SHORTEST_TABLE
    while length < max(map(len, tables)):
        length *= 4
    return torch.stack([float64(table + (math.inf,) * (length - len(table))) for table in tables])


def _per_element(method: Method, states: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip([*method.rtol, *method.atol], [*states, *states], strict=True)
    return [
        torch.as_tensor(tolerance, dtype=state.dtype, device=state.device).expand(state.shape)
        for tolerance, state in pairs
    ]


class _Options(NamedTuple):
    output: "_core.ode.Output"
    measured: int
    marks: int
    per_element: bool


class SearchLoop(SolverLoop):
    """src/ode/search.h lists its inputs and results."""

    def __init__(
        self, field: Field, event: Field | None, scheme: Scheme, options: _Options
    ) -> None:
        loop = _core.ode.search_loop(field.core, event.core if event else None, *scheme, *options)
        super().__init__(loop, field)
        self.usual_steps = 0  # that the last search took
        self._scheme, self._options = scheme, options
        self.can_race = scheme.tableau.is_explicit

    def beside_pytorch(
        self, tensors: Sequence[Tensor], results: Sequence[Tensor], steps: int
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """PyTorch takes the kernel's accepted steps, since rounding would make it choose others."""
        count, output = self.field.states, self._options.output
        (direction, last_time), states = tensors[0][:2], tensors[3 : 3 + count]
        first = 3 + count * (4 if self._options.per_element else 2)
        parameters = tensors[first : first + len(self.field.row_axes)]
        spans, *blocks = results[1 + 2 * count :]
        is_accepted = spans[:, 0, 2] != 0
        standstill = spans[:1, :, :1] * spans.new_tensor([1, 1, 0])
        taken = torch.cat([standstill, spans[is_accepted]])
        columns = 3 if self._scheme.tableau.is_adaptive else 2
        grid = self.field.cached(GridLoop, self._scheme, Output.POLYNOMIALS, False)
        found = grid.replay([direction, taken[:, :, :columns], *states, *parameters], len(taken))
        ends, polynomials = found[:count], found[count:]
        start, end, _ = taken[-1, 0]
        if output is Output.STATES and end >= last_time:
            fraction = (last_time - start) / (end - start)
            ends = [
                polynomial_at(polynomial[-1].unbind(1), fraction).view(state.shape)
                for polynomial, state in zip(polynomials, states, strict=True)
            ]
        ours = [*results[1 : 1 + count], *(block[is_accepted] for block in blocks)]
        return ours, [*ends, *(polynomial[1:] for polynomial in polynomials)][: len(ours)]


class Search:
    """Iterating over it runs the solve. Then `states` and `evaluations` are final.

    An attempt that was rejected, or came after the end, is a step without width.
    """

    def __init__(
        self,
        system: System,
        method: Method,
        states: Sequence[Tensor],
        times: Tensor,
        output: "_core.ode.Output",
        event: System | None = None,
        measured: int | None = None,
    ) -> None:
        """Only the first `measured` states count towards the error."""
        start, *between, self.end = times.tolist()
        self.system, self.method = system, method
        self.states = self._slopes = states
        self.evaluations = 0
        self._lanes = list(range(max(system.rows, 1)))
        self._event_parameters = event.parameters if event else []
        self._limit = batch_limit(states) if output is Output.POLYNOMIALS else LONGEST_BATCH
        progress = [start, method.first_step, _FRESH, 0, 0]
        self._progress = float64(progress * len(self._lanes)).view(-1, len(progress))

        rtol, atol = smallest(method.rtol), smallest(method.atol)
        self._settings = float64([system.direction, self.end, *method.control.values(), rtol, atol])
        self._marks = _marks(
            tuple([time * system.direction for time in method.step_t]),
            tuple([time * system.direction for time in method.jump_t]),
            tuple(between) if method.limits_steps() else (),
        )
        self._tolerances = [] if method.has_uniform_tolerances() else _per_element(method, states)
        self._loop = system.field.cached(
            SearchLoop,
            event and event.field,
            Scheme(method.tableau, method.cubic, method.perturb),
            _Options(output, measured or len(states), self._marks.shape[1], bool(self._tolerances)),
        )

    def __iter__(self) -> Iterator[DenseOutput]:
        # Attempts beyond the end are wasted, and a model in training needs about as many as before.
        steps = (0 if self.system.rows else self._loop.usual_steps) or FIRST_BATCH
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
        self._loop.usual_steps = self.evaluations // self.method.tableau.evaluations

    @property
    def time(self) -> float:
        """That the first lane has reached."""
        return float(self._progress[0, 0])

    def _launch(self, steps: int) -> DenseOutput:
        count = len(self.states)
        inputs = [self._settings, self._marks, self._progress, *self.states, *self._slopes]
        inputs += [*self._tolerances, *self.system.parameters, *self._event_parameters]
        with torch.no_grad():
            self._progress, *results = self._loop(self.system, inputs, steps)
        self.states, self._slopes = results[:count], results[count : 2 * count]
        spans, *polynomials = results[2 * count :]
        return DenseOutput(spans.cpu(), polynomials, self._lanes)

    def _review(self) -> dict[int, float]:
        """About how many more steps each unfinished lane needs, by its position."""
        remaining = {}
        rows = self._progress.tolist()[: len(self._lanes)]
        for position, (time, width, status, evaluations, _) in enumerate(rows):
            self.evaluations = max(self.evaluations, int(evaluations))
            if status in _FAILURES:
                row = f" in row {self._lanes[position]}" if self.system.rows else ""
                cause = _FAILURES[status].format(**self.method.control)
                tableau = self.method.tableau
                if status != _NOT_FINITE and tableau.is_explicit and tableau.is_adaptive:
                    cause += '. If the equation is stiff, use method="rodas4"'
                raise RuntimeError(
                    f"{tableau.name} stopped at "
                    f"t = {time * self.system.direction + 0.0:.9g}{row}: {cause}"
                )
            if status != _FINISHED:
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
