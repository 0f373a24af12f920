"""Solves over steps that are known beforehand."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import Method
from loopfuse._ode.dense import Steps, batch_limit, empty_solution
from loopfuse._ode.kernel import needs_gradient
from loopfuse._ode.system import System, float64

Output = _core.ode.Output


def run_grid(
    system: System,
    method: Method,
    states: Sequence[Tensor],
    knots: Tensor,
    output: "_core.ode.Output",
    sides: Tensor | None = None,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The last states, and the output of each step between `knots`, which is (steps + 1, lanes).

    An adaptive method needs the `sides` that its search reported.
    """
    cubic = method.cubic and output is Output.POLYNOMIALS
    is_single = knots.dtype == torch.float32
    kernel = system.field.kernel(
        _core.ode.grid_loop, method.tableau, output, cubic, method.perturb, is_single
    )
    spans = torch.stack([knots[:-1], knots[1:], *([] if sides is None else [sides])], 2)
    inputs = [float64(system.direction), spans, *states, *system.parameters]
    results = kernel(system.origin, inputs, len(spans), system.rows)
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
    blocks = run_grid(system, method, states, times[:, None], Output.STATES)[1]
    return [torch.cat([state[None], block]) for state, block in zip(states, blocks, strict=True)]


def solve_between_knots(
    system: System, method: Method, states: Sequence[Tensor], knots: Tensor, times: Tensor
) -> list[Tensor]:
    knots = knots[:, None]
    if needs_gradient(knots, times, *states, *system.parameters):
        polynomials = run_grid(system, method, states, knots, Output.POLYNOMIALS)[1]
        return Steps(knots, polynomials, [0]).sample(times, states)
    solution, limit = empty_solution(times, states), batch_limit(states)
    for first in range(0, len(knots) - 1, limit):
        part = knots[first : first + limit + 1]
        states, polynomials = run_grid(system, method, states, part, Output.POLYNOMIALS)
        Steps(part, polynomials, [0]).fill(times, solution)
    return solution
