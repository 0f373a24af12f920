"""Cuts a block of steps into tensors that differ in shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.extents import leading
from loopfuse._run.placement import sent


class _Corners(torch.autograd.Function):
    """One node for all steps: a slice for each would make a whole block of zeros in backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(block: Tensor, shapes: list[tuple[int, ...]]) -> tuple[Tensor, ...]:
        return tuple(
            step[leading(shape)].clone() for step, shape in zip(block, shapes, strict=True)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        given = [
            (step, gradient) for step, gradient in enumerate(gradients) if gradient is not None
        ]
        if not given:
            return None, None
        zeros = given[0][1].new_zeros(ctx.shape[1:])
        steps = [zeros] * len(gradients)
        for step, gradient in given:
            sizes = zip(ctx.shape[:0:-1], gradient.shape[::-1], strict=True)
            margins = [margin for whole, size in sizes for margin in (0, whole - size)]
            steps[step] = torch.constant_pad_nd(gradient, margins)
        return torch.stack(steps), None


def cut_corners(block: Tensor, shapes: list[tuple[int, ...]]) -> Sequence[Tensor]:
    """A copy of the leading corner of each step."""
    if any(shape[1:] != block.shape[2:] for shape in shapes):
        corners: Sequence[Tensor] = _Corners.apply(block, shapes)
        return corners
    # Only the first axis changes, as in a batch that shrinks, so two calls serve all steps.
    sizes = [shape[0] for shape in shapes]
    is_kept = torch.arange(block.size(1), device="cpu") < torch.tensor(sizes, device="cpu")[:, None]
    rows = sent(is_kept.flatten().nonzero()[:, 0], block.device)
    kept = block.flatten(0, 1).index_select(0, rows)
    return list(torch.ops.aten.split_with_sizes_copy(kept, sizes))
