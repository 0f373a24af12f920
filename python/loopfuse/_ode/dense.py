"""Reads the polynomials of steps at the requested times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.kernel import require_plain_backward

BATCH_BYTES = 8 << 20
LONGEST_BATCH = 4096


def batch_limit(states: Sequence[Tensor]) -> int:
    """How many steps' polynomials to hold at once, where no gradient needs them all."""
    per_step = 5 * sum(state.nbytes for state in states)
    return max(1, min(BATCH_BYTES // per_step, LONGEST_BATCH))


@dataclass
class Steps:
    """Consecutive steps of some lanes. A lane is a row with its own steps, or the whole batch."""

    knots: Tensor  # (steps + 1, lanes): the times between the steps
    polynomials: Sequence[Tensor]  # for each state, (steps, lanes, terms, elements)
    lanes: list[int]  # which they are; any further ones are padding

    def fill(self, times: Tensor, solution: Sequence[Tensor]) -> None:
        """Write the part of the solution that these steps cover, without a gradient."""
        knots, is_single = self.knots.double().contiguous(), self.knots.dtype == torch.float32
        times = times.double().contiguous()
        for polynomials, values in zip(self.polynomials, solution, strict=True):
            by_lane = values.view(len(times), -1, polynomials.shape[-1])
            _core.ode.sample(knots, polynomials, times, is_single, self.lanes, by_lane)

    def sample(self, times: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The whole solution, differentiable. The steps must cover the times."""
        knots, is_single = self.knots.double().contiguous(), self.knots.dtype == torch.float32
        times = times.double().contiguous()
        return [
            _Sample.apply(knots, polynomials, times, is_single, state.shape)
            for polynomials, state in zip(self.polynomials, states, strict=True)
        ]


def empty_solution(times: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    return [state.new_empty((len(times), *state.shape)) for state in states]


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, knots: Tensor, polynomials: Tensor, times: Tensor, is_single: bool, shape: Any
    ) -> Tensor:
        lanes = polynomials.shape[1]
        values = polynomials.new_empty((len(times), *shape))
        by_lane = values.view(len(times), lanes, -1)
        _core.ode.sample(knots, polynomials, times, is_single, list(range(lanes)), by_lane)
        ctx.is_single = is_single
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(knots, polynomials, times)
        return values

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if given[0] is None:
            return (None,) * 5
        require_plain_backward(*given)
        knots, polynomials, times = ctx.saved_tensors
        wants_time = ctx.needs_input_grad[0] or ctx.needs_input_grad[2]
        gradients = (
            torch.zeros_like(knots) if wants_time else None,
            torch.zeros_like(polynomials),
            torch.zeros_like(times) if wants_time else None,
        )
        _core.ode.sample_backward(
            knots, polynomials, times, ctx.is_single, given[0].contiguous(), gradients
        )
        return *gradients, None, None
