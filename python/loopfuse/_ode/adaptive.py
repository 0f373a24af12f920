"""Solves with step control. Gradients come from going over the accepted steps again."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._ode.arguments import Method
from loopfuse._ode.dense import DenseOutput, first_states
from loopfuse._ode.grid import Output, dense_over_spans, solve_over_spans
from loopfuse._ode.search import Search
from loopfuse._plan.transforms import is_mapped, is_transformed, unwrapped
from loopfuse._solving.solver_loop import needs_gradient
from loopfuse._solving.system import System, padded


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


def _search_steps(
    system: System, method: Method, states: Sequence[Tensor], times: Tensor
) -> tuple[Search, Tensor]:
    """Steps are chosen by the values alone, apart from any transform around the solve."""
    if not is_transformed():
        search = Search(system, method, states, times, Output.NOTHING)
        return search, accepted_steps(list(search))
    tensors = [times, *states, *system.parameters]
    if system.rows or not method.has_uniform_tolerances():
        raise Refusal(
            "under a transform, per_sample and tolerances with several entries are not fused",
            "leave those out",
        )
    if any(map(is_mapped, tensors)):
        raise Refusal(
            "under vmap, each member would choose steps of its own",
            "use a fixed-step method, or a batch with the option per_sample",
        )
    with temporarily_clear_interpreter_stack():
        times, *values = (unwrapped(tensor).detach() for tensor in tensors)
        plain = replace(system, parameters=values[len(states) :])
        search = Search(plain, method, values[: len(states)], times, Output.NOTHING)
        return search, accepted_steps(list(search))


def solve_adaptive(
    system: System, method: Method, states: Sequence[Tensor], times: Tensor
) -> tuple[list[Tensor], int]:
    """The solution, and the number of evaluations."""
    times = times.double()
    if needs_gradient(times, *states, *system.parameters):
        search, spans = _search_steps(system, method, states, times)
        spans = moving_with(times, spans, method, system.direction)
        solve = _solve_rows if system.rows else solve_over_spans
        solution = solve(system, method, states, spans, times)
    else:
        search = Search(system, method, states, times, Output.POLYNOMIALS)
        solution = first_states(times, states)
        for attempts in search:
            attempts.fill(times, solution)
    return solution, search.evaluations


def dense_solution(
    system: System, method: Method, states: Sequence[Tensor], times: Tensor
) -> tuple[DenseOutput, int]:
    """All the accepted steps, and the number of evaluations."""
    search, spans = _search_steps(system, method, states, times)
    spans = moving_with(times, spans, method, system.direction)
    return dense_over_spans(system, method, states, spans), search.evaluations
