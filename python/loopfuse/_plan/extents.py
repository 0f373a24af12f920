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


def factor_of(size: Any) -> Any:
    """The size itself, or in an export the number by which it multiplies its free sizes."""
    return int(size.node.expr.as_coeff_Mul()[0]) if isinstance(size, torch.SymInt) else size


def is_multiple(size: Any, witness: int) -> bool:
    return (factor := factor_of(size)) != 0 and factor % witness == 0


def resized(value: Any, sizes: Mapping[int, int]) -> Any:
    """A size, a shape or an argument, with `sizes` in the place of their witnesses."""
    if isinstance(value, list | tuple):
        return [resized(item, sizes) for item in value]
    if type(value) not in (int, torch.SymInt):
        return value
    replaced = 1
    for witness, size in sizes.items():
        while is_multiple(value, witness):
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
