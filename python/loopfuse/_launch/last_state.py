"""In eager, the last output of a loop is its final state. A kernel returns them as two tensors.

A hook on the state, or a gradient with respect to it, would then miss what comes through the
outputs. So that part is sent through the state too, and taken out again before the kernel's
backward, which gets it with the other outputs. Neither way copies the outputs' gradient.
"""

from typing import Any

import torch
from torch import Tensor


class _TakeOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, final: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return final.detach(), block.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, Tensor | None]:
        final, block = gradients
        if final is None or block is None:
            return final, block
        return final - block[-1], block


class _SendThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, final: Tensor, block: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return block.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, Tensor | None]:
        (block,) = gradients
        return None if block is None else block[-1], block


def tie(final: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    """The same values, with `block[-1]` depending on `final`."""
    if not final.requires_grad or torch._C._are_functorch_transforms_active():
        return final, block
    final, block = _TakeOut.apply(final, block)
    return final, _SendThrough.apply(final, block)
