"""Tells whether a tensor has been edited in place, or could be unseen."""

from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.scalars import is_array
from loopfuse._plan.transforms import in_any_member


def is_lent(value: Any) -> bool:
    """Whether its memory may have another owner, which comparing storages would not show."""
    if isinstance(value, Tensor) and torch._C._has_storage(value):
        return not value.untyped_storage().resizable()
    return is_array(value)


def has_same_values(a: Tensor, b: Tensor) -> bool:
    """NaN counts as equal to itself."""
    return a.shape == b.shape and not in_any_member(torch.any((a != b) & ~(a.isnan() & b.isnan())))


class EditMark:
    def __init__(self, tensor: Tensor, compares_values: bool = False) -> None:
        self._tensor = tensor
        counts_edits = not (compares_values or tensor.is_inference() or is_lent(tensor))
        self._copy = None if counts_edits else tensor.detach().clone()
        self._version = tensor._version if self._copy is None else 0

    def was_edited(self) -> bool:
        if self._copy is None:
            return bool(self._tensor._version != self._version)
        return not has_same_values(self._tensor, self._copy)
