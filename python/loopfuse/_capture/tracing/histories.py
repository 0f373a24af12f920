"""Histories: arrays that steps add to, and read at any position or up to their end.

One stands for a growing `cat`, a list of earlier states, or a buffer whose slots are written in
turn. Each write is a new entry, also in a ring, so that backward can read what any step saw.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.axes import Axes, cycled, differs
from loopfuse._plan import sources
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar


def _entries_at(self: Tensor, dim: int, index: Tensor) -> Tensor:
    return self.index_select(dim, index % self.size(dim))  # a stand-in may be shorter


def _store(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return self.index_copy(dim, index, source)


def entries_at(axes: Axes, array: Tensor, dim: int, index: Tensor) -> Tensor:
    arguments = {"self": array, "dim": dim, "index": index.to(array.device)}
    entries: Tensor = axes.recorder.record_function("aten::index_select", _entries_at, **arguments)
    return entries


@dataclass(eq=False)
class History:
    axes: Axes
    dim: int
    first: Tensor  # the array as the step begins
    array: Tensor  # as it is now
    length: Any  # likewise
    room: Scalar  # the length as the step ends, which is known only then
    added: list[Tensor] = field(default_factory=list)

    @classmethod
    def begin(cls, axes: Axes, entries: Any, sample: Tensor, dim: int, length: Any) -> "History":
        """`entries` is the source of those before the launch, and `sample` has some like them."""
        room = Scalar(None, True, operator.pos)
        with axes.recorder.outside_the_step():
            sample = cycled(sample.detach(), dim, axes.room_for(room))
        array = axes.given(sample, Role.CARRY, sources.Padded(entries, dim, sources.Largest(room)))
        return cls(axes, dim, array, array, length, room)

    def add(self, entries: Tensor) -> None:
        axes, count = self.axes, entries.size(self.dim)
        if axes.has_sized_shape(entries):
            raise differs("what a step adds to a history")
        with axes.recorder:
            index = axes.number(self.length) + torch.arange(count, device=self.array.device)
        arguments = {"self": self.array, "dim": self.dim, "index": index, "source": entries}
        with torch.set_grad_enabled(axes.recorder.tracks_grad):
            self.array = axes.recorder.record_function("loopfuse::store", _store, **arguments)
        self.length = axes.world.compute(operator.add, self.length, count)
        self.added.append(entries)

    def all_entries(self) -> Tensor:
        return self.axes.take(self.array, self.dim, self.axes.of_length(self.length))


@dataclass
class GrowingTensor:
    history: History
    first_length: Scalar
    first: Tensor  # what the step finds
    last: Tensor  # what its latest `cat` gave
    parts: tuple[int, ...] = ()  # of that
    equals: list[Tensor] = field(default_factory=list)  # earlier versions with the same entries

    def is_latest(self, tensor: Tensor) -> bool:
        return any(tensor is version for version in (self.last, *self.equals))


class GrowingTensors:
    """Follows `cache = torch.cat([cache, new], dim)`, for a step that reads `cache` back."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self.all: list[GrowingTensor] = []
        self._arrays: dict[tuple[int, int], Tensor] = {}  # by a version's index, and the axis

    def array_behind(self, tensor: Tensor, dim: int) -> Tensor:
        """What to read some entries from, so that backward costs no more than those."""
        return self._arrays.get((self._axes.recorder.index(tensor), dim), tensor)

    def is_version(self, tensor: Tensor, dim: int) -> bool:
        """Whether it is the latest of a tensor that grows along that axis."""
        return any(each.is_latest(tensor) and each.history.dim == dim for each in self.all)

    def renew(self, tensor: Tensor) -> Tensor:
        """For a view of all of it, which then takes its place."""
        growing = next(each for each in self.all if each.is_latest(tensor))
        growing.equals.append(growing.last)
        growing.last = self._version(growing.history)
        return growing.last

    def _version(self, history: History) -> Tensor:
        tensor = history.all_entries()
        self._axes.recorder.freeze(tensor)
        self._arrays[self._axes.recorder.index(tensor), history.dim] = history.array
        return tensor

    def present(self, real: Tensor, read: int, dim: int, length: Scalar) -> Tensor:
        if real.size(dim) == 0:
            self._axes.of_length(length)  # which refuses it
        history = History.begin(self._axes, sources.Variable(read), real, dim, length)
        first = self._version(history)
        self.all.append(GrowingTensor(history, length, first, first))
        return first

    def rewrite_of(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any] | None:
        if name != "aten::cat" or len(arguments["tensors"]) < 2:
            return None
        old, *pieces = arguments["tensors"]
        recorder = self._axes.recorder
        parts = tuple(map(recorder.index, arguments["tensors"]))
        is_tracked = torch.is_grad_enabled() == recorder.tracks_grad
        for growing in self.all:
            fits = all((p.dtype, p.dim()) == (old.dtype, old.dim()) for p in pieces)
            is_along = old.dim() > 0 and arguments["dim"] % old.dim() == growing.history.dim
            if not (is_along and fits and is_tracked and recorder.mask is None):
                continue
            if growing.is_latest(old):
                growing.parts = parts
                return functools.partial(self._grow, growing, pieces)
            # A step may join the same parts twice: to read lags, and to keep them.
            is_unedited = recorder.recording.edited_roots().isdisjoint(
                map(recorder.recording.root, parts)
            )
            if parts == growing.parts and is_unedited:
                return functools.partial(self.renew, growing.last)
        return None

    def _grow(self, growing: GrowingTensor, pieces: list[Tensor]) -> Tensor:
        growing.history.add(torch.cat(pieces, growing.history.dim))
        growing.equals = []
        growing.last = self._version(growing.history)
        return growing.last
