"""Sizes that change between steps. In a recording, a prime stands for each: its *witness*.

No other size or integer argument of the recording is a multiple of a witness, so a shape or a call
can be given its real sizes again. See also src/ir/extents.h.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    witness: int
    tensor: int  # that holds its value
    is_selection: bool  # whether it counts the entries that a mask picks; see src/lower/recording.h


def resized(value: Any, sizes: Mapping[int, int]) -> Any:
    """A size, a shape or an argument, with `sizes` in the place of their witnesses."""
    if isinstance(value, list | tuple):
        return [resized(item, sizes) for item in value]
    if type(value) is not int:
        return value
    replaced = 1
    for witness, size in sizes.items():
        while value != 0 and value % witness == 0:
            value, replaced = value // witness, replaced * size
    return value * replaced


def with_size(shape: torch.Size, dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    """A copy, followed by zeros."""
    zeros = tensor.new_zeros(with_size(tensor.shape, dim, size - tensor.size(dim)))
    return torch.cat([tensor, zeros], dim)


def leading(shape: Any) -> tuple[slice, ...]:
    """The index of a corner of that shape."""
    return tuple(slice(size) for size in shape)
