"""Solves until an event, and differentiates the time at which it happens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.adaptive import accepted_steps, moving_with, replay_steps
from loopfuse._ode.arguments import Method, smallest
from loopfuse._ode.dense import empty_solution
from loopfuse._ode.grid import Output, solve_between_knots
from loopfuse._ode.kernel import needs_gradient, require_plain_backward
from loopfuse._ode.search import Attempts, Search
from loopfuse._ode.system import System, float64

MOST_FIXED_STEPS = 20_000  # torchdiffeq's limit
MOST_HALVINGS = 64


def _locate(event: System, attempts: Attempts, tolerance: float) -> tuple[Tensor, int]:
    """The time of the event within the last accepted step, and how many halvings found it."""
    last = int(attempts.sides.nonzero()[-1, 0])
    start, end = attempts.knots[last : last + 2, 0].tolist()
    finest = max(tolerance / (end - start), 2.0**-MOST_HALVINGS)
    halvings = max(math.ceil(-math.log2(finest)), 1)
    polynomials = [block[last, 0] for block in attempts.polynomials]
    kernel = event.field.kernel(_core.ode.bisection_loop, len(polynomials[0]))
    inputs = [float64([event.direction, start, end]), *polynomials, *event.parameters]
    with torch.no_grad():
        return kernel(event.origin, inputs, halvings)[0], halvings


def solve_until_event(
    system: System, event: System, method: Method, states: Sequence[Tensor], start: Tensor
) -> tuple[Tensor, list[Tensor], int, int]:
    """The event's time; the solution at the start and then; evaluations of the two fields."""
    if not method.tableau.is_adaptive:
        control = method.control | {"max_num_steps": MOST_FIXED_STEPS}
        method = replace(method, first_step=float(method.step_size), control=control)
    start = start.double()
    search = Search(system, method, states, [start.item(), math.inf], Output.POLYNOMIALS, event)
    batches = []
    for attempts in search:
        batches.append(replace(attempts, polynomials=[]))
    end, halvings = _locate(event, attempts, smallest(method.atol))
    times = torch.stack([start, end])
    knots, sides = accepted_steps(batches)
    if not needs_gradient(start, *states, *system.parameters):
        solution = empty_solution(times, states)
        attempts.fill(times, solution)
        for values, state in zip(solution, states, strict=True):
            values[0] = state
    elif method.tableau.is_adaptive:
        solution = replay_steps(system, method, states, knots, sides, times)
    else:
        knots = moving_with(times, knots[1:, 0], method, system.direction)
        solution = solve_between_knots(system, method, states, knots, times)
    return end, solution, search.evaluations + method.cubic, len(sides) - 1 + halvings


class _Delay(torch.autograd.Function):
    """Zero, with the gradient of the time at which a margin that changes at `rate` vanishes."""

    @staticmethod
    def forward(ctx: Any, margin: Tensor, rate: Tensor) -> Tensor:
        ctx.save_for_backward(rate)
        return torch.zeros_like(margin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        require_plain_backward(*gradients)
        # The small term is torchdiffeq's: it keeps a grazing event from dividing by zero.
        return -gradients[0] / (ctx.saved_tensors[0] + 1e-12), None


def follow_event(
    slope: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    margin: Callable[[Tensor, Sequence[Tensor]], Tensor],
    time: Tensor,
    states: Sequence[Tensor],
) -> tuple[Tensor, Sequence[Tensor]]:
    """Let the time and the states then move with the event, by the implicit function theorem."""
    fixed_time = time.detach().to(states[0].dtype)
    value = margin(fixed_time, states)
    if not needs_gradient(value, *states):
        return time, states
    point = [tensor.detach().clone().requires_grad_() for tensor in (fixed_time, *states)]
    with torch.no_grad():
        slopes = [k.detach() for k in slope(fixed_time, [state.detach() for state in states])]
    rate, *by_state = torch.autograd.grad(
        margin(point[0], point[1:]), point, materialize_grads=True
    )
    for gradient, k in zip(by_state, slopes, strict=True):
        rate = rate + (gradient * k).sum()
    delay = _Delay.apply(value, rate)
    moved = [state + k * delay for state, k in zip(states, slopes, strict=True)]
    return time.detach() + delay.to(time.dtype), moved
