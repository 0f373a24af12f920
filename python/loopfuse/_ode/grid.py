"""Solves over steps that are known beforehand."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import Method
from loopfuse._ode.dense import DenseOutput, batch_limit, first_states
from loopfuse._ode.reference import Scheme, Stepper
from loopfuse._plan.recording import Role
from loopfuse._solving.field import Field
from loopfuse._solving.solver_loop import SolverLoop, needs_gradient, spans_between
from loopfuse._solving.system import System, float64

Output = _core.ode.Output

with torch.inference_mode(False):  # backward saves them
    _DIRECTIONS = {direction: float64([direction])[0] for direction in (1.0, -1.0)}


class GridLoop(SolverLoop):
    """src/ode/grid.h lists its inputs and results."""

    def __init__(
        self, field: Field, scheme: Scheme, output: "_core.ode.Output", has_single_times: bool
    ) -> None:
        loop = _core.ode.grid_loop(
            field.core, scheme.tableau, output, scheme.cubic, scheme.perturb, has_single_times
        )
        super().__init__(loop, field)
        self.roles = {1: Role.SEQUENCE} | dict.fromkeys(range(2, 2 + field.states), Role.CARRY)
        self._scheme, self._output = scheme, output
        self.can_race = self.can_replay = scheme.tableau.is_explicit

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        if not self.can_replay:
            return super().replay(tensors, steps)
        direction, spans, *others = tensors
        count = self.field.states
        stepper = Stepper(self.field, self._scheme, direction, others[:count], others[count:])
        history = []
        for start, end, *side in spans[:, 0]:
            polynomials = stepper.step(start, end, *(each.item() for each in side))
            if self._output is not Output.NOTHING:
                history.append(stepper.states if self._output is Output.STATES else polynomials)
        return stepper.states + [torch.stack(column) for column in zip(*history, strict=True)]


def run_grid(
    system: System,
    method: Method,
    states: Sequence[Tensor],
    spans: Tensor,
    output: "_core.ode.Output",
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The last states, and the output of each step.

    `spans` is (steps, lanes, columns): each step's start and end, and for an adaptive method the
    side that its search reported.
    """
    scheme = Scheme(method.tableau, method.cubic and output is Output.POLYNOMIALS, method.perturb)
    loop = system.field.cached(GridLoop, scheme, output, spans.dtype == torch.float32)
    inputs = [_DIRECTIONS[system.direction], spans, *states, *system.parameters]
    results = loop(system, inputs, spans.shape[0])
    return results[: len(states)], results[len(states) :]


def even_grid(times: Tensor, step_size: float | Tensor) -> Tensor:
    """Steps of that size from the first time, with the last one cut short."""
    count = max(math.ceil(((times[-1] - times[0]) / step_size + 1).item()), 2)
    starts = torch.arange(count - 1, dtype=times.dtype, device="cpu") * step_size + times[0]
    return torch.cat([starts, times[-1:]])


def solve_at_knots(
    system: System, method: Method, states: Sequence[Tensor], times: Tensor
) -> list[Tensor]:
    """Take one step from each time to the next."""
    blocks = run_grid(system, method, states, spans_between(times), Output.STATES)[1]
    return [torch.cat([state[None], block]) for state, block in zip(states, blocks, strict=True)]


def dense_over_spans(
    system: System, method: Method, states: Sequence[Tensor], spans: Tensor
) -> DenseOutput:
    polynomials = run_grid(system, method, states, spans, Output.POLYNOMIALS)[1]
    return DenseOutput(spans, polynomials, list(range(spans.shape[1])))


def solve_over_spans(
    system: System, method: Method, states: Sequence[Tensor], spans: Tensor, times: Tensor
) -> list[Tensor]:
    """Differentiable. The steps must cover the times."""
    return dense_over_spans(system, method, states, spans).sample(times, states)


def solve_between_knots(
    system: System, method: Method, states: Sequence[Tensor], knots: Tensor, times: Tensor
) -> list[Tensor]:
    spans = spans_between(knots)
    if needs_gradient(knots, times, *states, *system.parameters):
        return solve_over_spans(system, method, states, spans, times)
    solution = first_states(times, states)
    for part in spans.split(batch_limit(states)):
        states, polynomials = run_grid(system, method, states, part, Output.POLYNOMIALS)
        DenseOutput(part, polynomials, [0]).fill(times, solution)
    return solution
