"""Solves until an event, and differentiates the time at which it happens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.adaptive import accepted_steps, moving_with
from loopfuse._ode.arguments import Method, smallest
from loopfuse._ode.dense import DenseOutput, first_states
from loopfuse._ode.grid import Output, solve_over_spans
from loopfuse._ode.reference import polynomial_at
from loopfuse._ode.search import Search
from loopfuse._solving.field import Field
from loopfuse._solving.solver_loop import SolverLoop, needs_gradient, require_plain_backward
from loopfuse._solving.system import System, float64

MOST_FIXED_STEPS = 20_000  # torchdiffeq's limit
MOST_HALVINGS = 64  # more than the bits of a float64


class BisectionLoop(SolverLoop):
    """src/ode/search.h lists its inputs and results."""

    def __init__(self, event: Field, terms: int, shapes: tuple[torch.Size, ...]) -> None:
        super().__init__(_core.ode.bisection_loop(event.core, terms), event)
        self._shapes = shapes

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        (direction, start, end), *others = tensors
        polynomials, parameters = others[: len(self._shapes)], others[len(self._shapes) :]
        before, after = start, end
        for _ in range(steps):
            middle = (before + after) / 2
            states = [
                polynomial_at(polynomial.unbind(), (middle - start) / (end - start)).view(shape)
                for polynomial, shape in zip(polynomials, self._shapes, strict=True)
            ]
            time = (middle * direction).to(states[0].dtype)
            (margin,) = self.field.evaluate(time, states, parameters)
            before, after = (middle, after) if margin > 0 else (before, middle)
        return [(before + after) / 2]


def _locate(
    event: System, states: Sequence[Tensor], attempts: DenseOutput, tolerance: float
) -> tuple[Tensor, int]:
    """The time of the event within the last accepted step, and how many halvings found it."""
    last = int(attempts.spans[:, 0, 2].nonzero()[-1])
    start, end, _ = attempts.spans[last, 0].tolist()
    finest = max(tolerance / (end - start), 2.0**-MOST_HALVINGS)
    halvings = max(math.ceil(-math.log2(finest)), 1)
    polynomials = [block[last, 0] for block in attempts.polynomials]
    shapes = tuple(state.shape for state in states)
    loop = event.field.cached(BisectionLoop, len(polynomials[0]), shapes)
    inputs = [float64([event.direction, start, end]), *polynomials, *event.parameters]
    with torch.no_grad():
        return loop(event, inputs, halvings)[0].cpu(), halvings


def solve_until_event(
    system: System, event: System, method: Method, states: Sequence[Tensor], start: Tensor
) -> tuple[Tensor, list[Tensor], int, int]:
    """The event's time; the solution at the start and then; evaluations of the two fields."""
    if not method.tableau.is_adaptive:
        control = method.control | {"max_num_steps": MOST_FIXED_STEPS}
        method = replace(method, first_step=float(method.step_size), control=control)
    start = start.double()
    endless = float64([start.item(), math.inf])
    search = Search(system, method, states, endless, Output.POLYNOMIALS, event)
    batches = []
    for attempts in search:
        batches.append(replace(attempts, polynomials=[]))
    end, halvings = _locate(event, states, attempts, smallest(method.atol))
    times, spans = torch.stack([start, end]), accepted_steps(batches)
    checks = len(spans) - 1 + halvings
    if needs_gradient(start, *states, *system.parameters):
        spans = spans if method.tableau.is_adaptive else spans[1:, :, :2]
        spans = moving_with(times, spans, method, system.direction)
        solution = solve_over_spans(system, method, states, spans, times)
    else:
        solution = first_states(times, states)
        attempts.fill(times, solution)
    return end, solution, search.evaluations + method.cubic, checks


class _Delay(torch.autograd.Function):
    """Zero, with the gradient of the time at which a margin that changes at `rate` vanishes."""

    @staticmethod
    def forward(ctx: Any, margin: Tensor, rate: Tensor) -> Tensor:
        ctx.save_for_backward(rate)
        return torch.zeros_like(margin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        require_plain_backward("the time of an event", *gradients)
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
    probed = margin(point[0], point[1:])
    if not probed.requires_grad:  # a step or a sign: nothing says how the event would move
        return time, states
    rate, *by_state = torch.autograd.grad(probed, point, materialize_grads=True)
    for gradient, k in zip(by_state, slopes, strict=True):
        rate = rate + (gradient * k).sum()
    delay = _Delay.apply(value, rate)
    moved = [state + k * delay for state, k in zip(states, slopes, strict=True)]
    return time.detach() + delay.to(time.dtype), moved
