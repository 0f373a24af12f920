"""Solves with step control. Gradients come from going over the accepted steps again."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse._ode.arguments import Method
from loopfuse._ode.dense import Steps, empty_solution
from loopfuse._ode.grid import Output, run_grid
from loopfuse._ode.kernel import needs_gradient
from loopfuse._ode.search import Attempts, Search
from loopfuse._ode.system import System, float64, padded


def _accepted_by_one_lane(batches: Sequence[Attempts]) -> tuple[Tensor, Tensor]:
    """For the usual few steps, lists are quicker than tensors."""
    knots, sides = batches[0].knots[0].tolist() * 2, [0.0]
    for batch in batches:
        for (end,), (side,) in zip(batch.knots.tolist()[1:], batch.sides.tolist(), strict=True):
            if side != 0:
                knots.append(end)
                sides.append(side)
    return float64(knots).unsqueeze(1), float64(sides).unsqueeze(1)


def accepted_steps(batches: Sequence[Attempts]) -> tuple[Tensor, Tensor]:
    """Knots and sides for `run_grid`. A lane with fewer steps ends in steps without width."""
    start = batches[0].knots[:1]
    if start.shape[1] == 1:
        return _accepted_by_one_lane(batches)
    all_ends, all_sides = [], []
    for batch in batches:
        ends, sides = batch.knots[1:], batch.sides
        if len(batch.lanes) < start.shape[1]:
            ends, sides = start.repeat(len(ends), 1), start.new_zeros(len(ends), start.shape[1])
            ends[:, batch.lanes] = batch.knots[1:, : len(batch.lanes)]
            sides[:, batch.lanes] = batch.sides[:, : len(batch.lanes)]
        all_ends.append(ends)
        all_sides.append(sides)
    ends, sides = torch.cat(all_ends), torch.cat(all_sides)
    order = (sides == 0).argsort(dim=0, stable=True)[: int(sides.count_nonzero(0).max())]
    knots = torch.cat([start, start, ends.gather(0, order)]).cummax(0).values
    return knots, torch.cat([torch.zeros_like(start), sides.gather(0, order)])


def moving_with(times: Tensor, knots: Tensor, method: Method, direction: float) -> Tensor:
    """Let the knots follow the start time, up to the first that the user prescribed."""
    if not needs_gradient(times):
        return knots
    start = times[0]
    marks = [time * direction for time in (*method.step_t, *method.jump_t)]
    pinned = min((time for time in marks if time > start), default=math.inf)
    return knots + (knots < pinned) * (start - start.detach())


def replay_steps(
    system: System,
    method: Method,
    states: Sequence[Tensor],
    knots: Tensor,
    sides: Tensor,
    times: Tensor,
) -> list[Tensor]:
    knots = moving_with(times, knots, method, system.direction)
    polynomials = run_grid(system, method, states, knots, Output.POLYNOMIALS, sides)[1]
    return Steps(knots, polynomials, list(range(knots.shape[1]))).sample(times, states)


def _replay_rows(
    system: System,
    method: Method,
    states: Sequence[Tensor],
    knots: Tensor,
    sides: Tensor,
    times: Tensor,
) -> list[Tensor]:
    """Rows with similar numbers of steps go together, so that none waits long for another."""
    counts = sides.count_nonzero(0).tolist()
    groups = defaultdict(list)
    for row, count in enumerate(counts):
        groups[(max(counts) // count).bit_length()].append(row)
    if len(groups) == 1:
        return replay_steps(system, method, states, knots, sides, times)
    parts = []
    for rows in groups.values():
        chosen, steps = padded(rows), 1 + max(counts[row] for row in rows)
        part = replay_steps(
            system.select(chosen),
            method,
            [state[chosen] for state in states],
            knots[: steps + 1, chosen],
            sides[:steps, chosen],
            times,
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
        search = Search(system, method, states, times.tolist(), Output.NOTHING)
        replay = _replay_rows if system.rows else replay_steps
        solution = replay(system, method, states, *accepted_steps(list(search)), times)
    else:
        search = Search(system, method, states, times.tolist(), Output.POLYNOMIALS)
        solution = empty_solution(times, states)
        for attempts in search:
            attempts.fill(times, solution)
    return solution, search.evaluations
