"""A random call of a step. Each is the very call that PyTorch would make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.extents import with_size

_WIDEST_VECTOR = 8  # in elements


def alignment_of(tensor: Tensor) -> int:
    """A GPU's dropout picks its kernel, and so its mask, by this. It is 0 if there are gaps."""
    axes = sorted(
        (stride, n) for stride, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1
    )
    elements = 1
    for stride, size in axes:
        if stride != elements:
            return 0
        elements *= size
    return math.gcd(tensor.storage_offset(), elements, _WIDEST_VECTOR)


def _aligned_as(tensor: Tensor, alignment: int | None) -> Tensor:
    """Of that shape and order, and any values. With None, the tensor itself."""
    if alignment is None or alignment == alignment_of(tensor):
        return tensor
    if alignment == 0:
        return tensor.new_empty(()).expand(tensor.shape)
    room = tensor.new_empty(alignment + tensor.numel())
    return room.as_strided(tensor.shape, tensor.stride(), alignment)


def default_generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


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
            rate, alignment = self.parameters
            return tensor.copy_(torch.native_dropout(_aligned_as(tensor, alignment), rate, True)[1])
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
