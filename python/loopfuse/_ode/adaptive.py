"""Solves with step control. Gradients come from going over the accepted steps again."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import Method
from loopfuse._ode.dense import DenseOutput, first_states
from loopfuse._ode.grid import Output, solve_over_spans
from loopfuse._ode.search import Search
from loopfuse._ode.solver_loop import needs_gradient
from loopfuse._ode.system import System, padded


def accepted_steps(batches: Sequence[DenseOutput]) -> Tensor:
    """The spans for `run_grid`."""
    table = _core.ode.accepted_steps([(batch.spans, batch.lanes) for batch in batches])
    return torch.frombuffer(table, dtype=torch.float64).view(-1, len(batches[0].lanes), 3)


def moving_with(times: Tensor, spans: Tensor, method: Method, direction: float) -> Tensor:
    """Let the steps follow the start time, up to the first time that the user prescribed."""
    if not needs_gradient(times):
        return spans
    start = times[0]
    marks = [time * direction for time in (*method.step_t, *method.jump_t)]
    pinned = min((time for time in marks if time > start), default=math.inf)
    return spans + (spans < pinned) * (start - start.detach())


def _solve_rows(
    system: System, method: Method, states: Sequence[Tensor], spans: Tensor, times: Tensor
) -> list[Tensor]:
    """Rows with similar numbers of steps go together, so that none waits long for another."""
    counts = spans[:, :, 2].count_nonzero(0).tolist()
    most, groups = max(counts), defaultdict(list)
    for row, count in enumerate(counts):
        groups[(most // count).bit_length()].append(row)
    if len(groups) == 1:
        return solve_over_spans(system, method, states, spans, times)
    parts = []
    for rows in groups.values():
        chosen, steps = padded(rows), 1 + max(counts[row] for row in rows)
        own_states = [state[chosen] for state in states]
        part = solve_over_spans(
            system.select(chosen), method, own_states, spans[:steps, chosen], times
        )
        parts.append([values[:, : len(rows)] for values in part])
    order = torch.tensor([row for rows in groups.values() for row in rows], device="cpu").argsort()
    return [torch.cat(columns, 1).index_select(1, order) for columns in zip(*parts, strict=True)]


def solve_adaptive(
    system: System, method: Method, states: Sequence[Tensor], times: Tensor
) -> tuple[list[Tensor], int]:
    """The solution, and the number of evaluations."""
    times = times.double()
    if needs_gradient(times, *states, *system.parameters):
        search = Search(system, method, states, times, Output.NOTHING)
        spans = moving_with(times, accepted_steps(list(search)), method, system.direction)
        solve = _solve_rows if system.rows else solve_over_spans
        solution = solve(system, method, states, spans, times)
    else:
        search = Search(system, method, states, times, Output.POLYNOMIALS)
        solution = first_states(times, states)
        for attempts in search:
            attempts.fill(times, solution)
    return solution, search.evaluations
