"""A random call of a step. Each is the very call that PyTorch would make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.extents import with_size


@dataclass(frozen=True, eq=False)
class Draw:
    # Of Tensor, that fills it; of torch, if it has operands; "randperm"; or "native_dropout",
    # for its mask.
    method: str
    parameters: tuple[Any, ...]
    generator: torch.Generator | None
    sample: Tensor  # with the strides of the tensor that eager fills, which decide the order
    mask: Any  # the condition under which the step draws, or None for always
    shape: tuple[Any, ...] | None = (
        None  # if it changes: numbers, and scalars for the sizes that do
    )
    whole: tuple[Any, ...] | None = None  # then the input's shape is the largest that this has
    selected: int | None = None  # an axis, of which it fills what its operand, a mask, picks

    def fill(self, tensor: Tensor) -> Tensor:
        if self.method == "native_dropout":  # it takes no generator
            rate, is_dense = self.parameters
            # A GPU has another kernel, and so another mask, for a tensor with gaps.
            like = tensor if is_dense else tensor.new_empty(()).expand(tensor.shape)
            return tensor.copy_(torch.native_dropout(like, rate, True)[1])
        if self.method == "randperm":
            for row in tensor.view(-1, tensor.size(-1)):
                torch.randperm(len(row), generator=self.generator, out=row)
            return tensor
        filled: Tensor = getattr(tensor, self.method)(*self.parameters, generator=self.generator)
        return filled

    def make(self, operands: Sequence[Tensor]) -> Tensor:
        like = self.sample
        if not operands:
            return self.fill(like.new_empty_strided(like.shape, like.stride()))
        if self.selected is not None:
            positions = operands[0].nonzero()[:, 0]
            part = like.new_empty(with_size(like.shape, self.selected, len(positions)))
            return like.index_copy(self.selected, positions, self.fill(part))
        dtype = like.dtype if like.is_floating_point() else operands[0].dtype
        arguments = [*(operand.detach().to(dtype) for operand in operands), *self.parameters]
        made: Tensor = getattr(torch, self.method)(*arguments, generator=self.generator)
        return made
