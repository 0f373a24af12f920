"""Reads the polynomials of steps at the requested times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.reference import polynomial_at
from loopfuse._plan.transforms import is_transformed
from loopfuse._run import gpu
from loopfuse._run.autograd_node import is_plain_backward

BATCH_BYTES = 8 << 20  # an estimate of what stays in the last cache
LONGEST_BATCH = 4096  # steps: by then, a launch's own cost is next to nothing


def batch_limit(states: Sequence[Tensor]) -> int:
    """How many steps' polynomials to hold at once, where no gradient needs them all."""
    per_step = 5 * sum(state.nbytes for state in states)
    return max(1, min(BATCH_BYTES // per_step, LONGEST_BATCH))


def first_states(times: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """A solution of which only the first time is filled in."""
    solution = [state.new_empty((len(times), *state.shape)) for state in states]
    for values, state in zip(solution, states, strict=True):
        values[0] = state.detach()
    return solution


@dataclass
class DenseOutput:
    """Consecutive steps of some lanes. A lane is a row with its own steps, or the whole batch."""

    spans: Tensor  # (steps, lanes, columns), on the CPU: each step's start and end come first
    polynomials: Sequence[Tensor]  # for each state, (steps, lanes, terms, elements)
    lanes: list[int]  # which they are; any further ones are padding

    def fill(self, times: Tensor, solution: Sequence[Tensor]) -> None:
        """Write the part of the solution that these steps cover, without a gradient."""
        if gpu.is_gpu(solution[0].device):
            self._fill_in_pytorch(times, solution)
            return
        spans, times, is_single = _for_core(self.spans, times)
        for polynomials, values in zip(self.polynomials, solution, strict=True):
            all_lanes = values.shape[1:].numel() // polynomials.shape[3]
            _core.ode.sample(spans, polynomials, times, is_single, self.lanes, all_lanes, values)

    def _fill_in_pytorch(self, times: Tensor, solution: Sequence[Tensor]) -> None:
        """For one lane."""
        ends = torch.stack([self.spans[0, 0, 0], self.spans[-1, 0, 1]]).double()
        first, last = torch.searchsorted(times.double().contiguous(), ends, right=True).tolist()
        for polynomials, values in zip(self.polynomials, solution, strict=True):
            part = values[first:last]
            part.copy_(_interpolate(self.spans, polynomials, times[first:last]).reshape_as(part))

    def at(self, times: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """As `sample`, for times of any shape and in any order."""
        spans, flat = self.spans[1:], times.flatten()  # the first step has no width
        return [
            _interpolate(spans, polynomials[1:], flat, is_start_given=False).reshape(
                times.shape + y.shape
            )
            for polynomials, y in zip(self.polynomials, states, strict=True)
        ]

    def sample(self, times: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The whole solution, differentiable. The steps must cover the times."""
        solution = []
        for polynomials, state in zip(self.polynomials, states, strict=True):
            shape = (times.shape[0], *state.shape)
            if gpu.is_gpu(state.device) or is_transformed():
                solution.append(_interpolate(self.spans, polynomials, times).reshape(shape))
            else:
                solution.append(_Sample.apply(self.spans, polynomials, times, shape))
        return solution


def _for_core(spans: Tensor, times: Tensor) -> tuple[Tensor, Tensor, bool]:
    return spans.double().contiguous(), times.double().contiguous(), spans.dtype == torch.float32


def _interpolate(
    spans: Tensor, polynomials: Tensor, times: Tensor, *, is_start_given: bool = True
) -> Tensor:
    """What src/ode/dense.cpp computes, for any device and any derivative.

    If the start is given, the state there does not move with its time.
    """
    starts, ends = spans[:, :, 0].T, spans[:, :, 1].T
    times = times.to(spans.dtype).expand(len(ends), -1)
    steps = torch.searchsorted(ends.detach().contiguous(), times.detach().contiguous())
    start, end = starts.gather(1, steps), ends.gather(1, steps)
    # The step there may have no width, or not be finite.
    is_first = (times == start) & is_start_given
    fraction = torch.where(is_first, 0, (times - start) / torch.where(is_first, 1, end - start))
    if polynomials.shape[2] == 2:
        fraction = torch.where(fraction == 1, 1, fraction)  # a line's corner has no slope

    device = polynomials.device
    lanes = torch.arange(len(ends), device=device)
    terms = polynomials[steps.T.to(device), lanes].unbind(2)
    values = polynomial_at(terms, fraction.T.unsqueeze(2).to(device))
    return torch.where(is_first.T.unsqueeze(2).to(device), terms[0], values)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spans: Tensor, polynomials: Tensor, times: Tensor, shape: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(spans, polynomials, times)
        spans, times, is_single = _for_core(spans, times)
        lanes, values = polynomials.shape[1], polynomials.new_empty(shape)
        _core.ode.sample(spans, polynomials, times, is_single, list(range(lanes)), lanes, values)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (given,) = gradients
        if given is None:
            return None, None, None, None
        if not is_plain_backward(given):
            return *_backward_in_pytorch(ctx.saved_tensors, given), None
        spans, polynomials, times = ctx.saved_tensors
        spans, times, is_single = _for_core(spans, times)
        wants_time = ctx.needs_input_grad[0] or ctx.needs_input_grad[2]
        found = (
            torch.zeros_like(spans) if wants_time else None,
            torch.zeros_like(polynomials),
            torch.zeros_like(times) if wants_time else None,
        )
        _core.ode.sample_backward(spans, polynomials, times, is_single, given.contiguous(), found)
        return *found, None


def _backward_in_pytorch(inputs: Sequence[Tensor], given: Tensor) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of each, or an input that depends on another would be counted twice.
        leaves = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        values = _interpolate(*leaves).reshape(given.shape)
        return torch.autograd.grad(values, leaves, given, create_graph=create_graph)
