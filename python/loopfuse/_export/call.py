"""What is checked as the outermost compiled call of an export ends."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import FallbackWarning, Place
from loopfuse._export import tracer
from loopfuse._plan.symbolic import is_free


@dataclass
class ExportedCall:
    _ranges: dict[Any, Any] = field(default_factory=dict)  # of the free sizes, as it began
    _watched: list[tuple[Tensor, int, Place]] = field(default_factory=list)  # with their versions
    lengths: list[tuple[Any, Place]] = field(default_factory=list)  # of its scans
    lists: list[Any] = field(default_factory=list)  # that those have filled

    def watch(self, tensors: Iterable[Any], place: Place) -> None:
        """In eager they share memory, but here they do not. So none may be edited in place."""
        self._watched += [(x, x._version, place) for x in tensors if isinstance(x, Tensor)]

    def _require_unedited(self) -> None:
        for tensor, version, place in self._watched:
            if tensor._version != version:
                raise RuntimeError(
                    f"loopfuse cannot export {place.describe()}: a tensor is edited in place after "
                    "it, and shares its memory with a result of the loop. Write `x = x + y` for "
                    "`x += y`, or let the loop keep a clone."
                )

    def _warn_of_conditions(self) -> None:
        """An exported program checks them, but ONNX cannot."""
        conditions = {
            condition: place
            for length, place in self.lengths
            if is_free(length)
            for condition in tracer.conditions_on(length, self._ranges)
        }
        for condition, place in conditions.items():
            message = (
                f"the ONNX model of {place.describe()} is right only at lengths where {condition}, "
                "and does not check that.\nThe code asks that of the length. To lift the limit, "
                "express the choice with torch.where."
            )
            warnings.warn_explicit(message, FallbackWarning, *place.line)

    def finish(self) -> None:
        self._require_unedited()
        if torch.onnx.is_in_onnx_export():
            self._warn_of_conditions()
        if tracer.is_whole_program():
            for items in self.lists:  # PyTorch would count those that the model has kept
                items.replace([])


class _Running(threading.local):
    call = ExportedCall()


running = _Running()
