"""Random calls that take turns inside a kernel's steps, as host calls.

How many numbers a Gamma or Poisson draw takes from its generator depends on its argument, so
nothing can be drawn ahead of it. Each draw of such a step hands a *turn* on to the next, and the
last to the next step. That keeps them in order, and keeps those whose result is not used.

A turn also names a place in the launch's log. Only the first run draws: whatever runs the steps
again, for a checkpoint or a derivative, finds the same samples there.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions.dirichlet import _Dirichlet_backward

from loopfuse._plan.draws import Draw
from loopfuse._plan.recording import CPU, HALVES

_TURNS_PER_LOG = 1 << 24  # a launch is limited to far fewer; see planning/late_plan.py
_numbers = itertools.count()
_logs: "weakref.WeakValueDictionary[int, DrawLog]" = weakref.WeakValueDictionary()

# From the sample, the argument and the sample's gradient.
_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "_standard_gamma": lambda x, shape, gradient: gradient * torch._standard_gamma_grad(shape, x),
    "_sample_dirichlet": _Dirichlet_backward,
}


class DrawLog:
    """The samples of one launch. It must be kept for as long as the steps may run again."""

    def __init__(self) -> None:
        self.samples: list[Tensor] = []
        self._number = next(_numbers)
        _logs[self._number] = self

    def first_turn(self) -> Tensor:
        return torch.tensor(self._number * _TURNS_PER_LOG, device=CPU)


class _Reparametrized(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(sample: Tensor, argument: Tensor, method: str) -> Tensor:
        return sample.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, argument, ctx.method = inputs
        ctx.save_for_backward(output, argument)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sample, argument = ctx.saved_tensors
        return None, _GRADIENTS[ctx.method](sample, argument, gradient), None


def take_turn(
    draw: Draw, /, turn: Tensor, taken: Tensor | None, operands: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The sample, and the next turn. A step that skips the draw gets the recorded sample."""
    if taken is None or taken:
        number, position = divmod(int(turn), _TURNS_PER_LOG)
        samples = _logs[number].samples
        if position == len(samples):
            samples.append(draw.make(operands))
        sample, turn = samples[position], turn + 1
    else:
        sample, operands = draw.sample, []
    sample = sample.float() if sample.dtype in HALVES else sample  # as kernels hold them
    if operands and operands[0].requires_grad:
        sample = _Reparametrized.apply(sample, operands[0], draw.method)
    return sample, turn
