"""Complex tensors as real ones, with an axis for their two parts."""

import torch
from torch import Tensor


def as_real(tensor: Tensor, axis: int) -> Tensor:
    """A real one stays as it is."""
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.resolve_conj()).movedim(-1, axis)


def as_complex(tensor: Tensor, axis: int) -> Tensor:
    return torch.complex(tensor.select(axis, 0), tensor.select(axis, 1))
