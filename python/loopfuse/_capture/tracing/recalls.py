"""Reads of what earlier steps wrote to a list or a buffer, through a history; see histories.py."""

import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from loopfuse._capture.tracing.buffers import Buffer, Buffers
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.histories import History, entries_at
from loopfuse._capture.tracing.reads import Read
from loopfuse._errors import StepsDiffer
from loopfuse._plan import sources
from loopfuse._plan.scalars import Scalar, value_of
from loopfuse._plan.symbolic import PLAIN_TENSORS

UNLIKE_ELEMENTS = StepsDiffer(
    "the step reads far back in a list whose elements are not all tensors of one shape",
    "start the list with tensors of the shape and dtype that the step adds",
)


@dataclass
class ListPart:
    """`items[start:stop]` of a list that grows. It can only be stacked or concatenated."""

    items: list[Any]
    start: Any
    stop: Any
    length: Any  # of the list, when it was sliced


class ListHistory:
    def __init__(self, buffers: Buffers, buffer: Buffer, dim: int, stacks: bool) -> None:
        world, items = buffers.world, buffer.base
        has_elements = world.assume(world.compute(operator.gt, buffer.first_length, 0))
        if not has_elements or type(items[-1]) not in PLAIN_TENSORS:
            raise UNLIKE_ELEMENTS.copy()
        self._buffer, self._stacks, self._like = buffer, stacks, sources.signature(items[-1])
        self.items, self._appended = items, 0
        with world.recorder.outside_the_step():
            sample = items[-1].unsqueeze(dim) if stacks else items[-1]
        self.dim = dim % sample.dim()
        self.entries_each = sample.size(dim)
        length = world.compute(operator.mul, buffer.first_length, self.entries_each)
        joined = sources.Joined(world.outside[id(items)].index, self._like, stacks)
        self.history = History.begin(world.axes, joined, sample, self.dim, length)
        # Elements that were added before the step's end, each with the number of calls so far.
        self.early: list[tuple[Tensor, int]] = []
        buffer.is_indexed = True

    def catch_up(self, is_step_over: bool = False) -> History:
        """Add what the step has appended so far."""
        appended = [entry for entry in self._buffer.entries.values() if entry.appended]
        for entry in appended[self._appended :]:
            is_tensor = type(entry.value) in PLAIN_TENSORS
            is_alike = is_tensor and sources.signature(entry.value) == self._like
            if entry.mask is not None:
                raise StepsDiffer(
                    "the step reads far back in a list to which only some steps add",
                    "add to it at every step, and mask the entries that do not count",
                )
            if not is_alike:
                raise UNLIKE_ELEMENTS.copy()
            with self.history.axes.recorder, torch.set_grad_enabled(self._tracks_grad()):
                self.history.add(entry.value.unsqueeze(self.dim) if self._stacks else entry.value)
            calls = len(self.history.axes.recorder.recording.calls)
            self.early += [] if is_step_over else [(entry.value, calls)]
        self._appended = len(appended)
        return self.history

    def _tracks_grad(self) -> bool:
        return self.history.axes.recorder.tracks_grad


def _entry_in_ring(newest: Any, newest_slot: Any, slot: Any, slots: Any) -> Any:
    return newest - (newest_slot - slot) % slots


class BufferHistory:
    """For a tensor or a list of which each step overwrites the next slot.

    A ring's history starts with all its slots, the oldest first. Any other buffer is read only
    before the slot that comes next, and a slot's number is that of its entry.
    """

    def __init__(self, buffers: Buffers, read: Read) -> None:
        self._world = world = buffers.world
        self._buffers, self._read, self.base = buffers, read, read.seen
        self.dim, first_slot = world.hints.buffers[read.path]
        self.is_ring = read.path not in world.hints.filled_in_order
        self.has_written = False
        self.newest_element: Any = None
        if isinstance(self.base, Tensor):
            self.slots = world.size_of(read, self.dim, varies=False)
            sample, index, self._like = read.real, world.recorder.index(self.base), None
        else:
            self.slots = world.compute(len, Scalar(self.base, False, read=read.index))
            with world.recorder.outside_the_step():
                sample, index = self.base[0].unsqueeze(0), None
            self._like = sources.signature(self.base[0])
        # The step may read before it shows which slot it writes.
        self._slot = Scalar(first_slot, True, operator.mod)
        if self.is_ring:
            length = world.compute(operator.add, self.slots, world.step_number())
        else:
            length = self._slot
        base = sources.Base(read.index, index, self.dim)
        written = sources.Written(base, self._slot, self.is_ring, self._like)
        self.history = History.begin(world.axes, written, sample, self.dim, length)
        self._copies: list[tuple[Tensor, Any]] = []  # reads so far, with their slots if known

    def give_up(self) -> NoReturn:
        """The buffer becomes a carry, which each step copies."""
        self._world.hints.no_history.add(self._read.path)
        del self._world.hints.buffers[self._read.path]
        raise RecordAgain

    def note_write(self) -> None:
        """The step has just assigned to the buffer."""
        world, recorder = self._world, self._world.recorder
        buffer = self._buffers.all.get((id(self.base), self.dim))
        entry = None if buffer is None else buffer.entries.get(self._slot.value)
        if self.has_written or entry is None or entry.found is not None or entry.mask is not None:
            self.give_up()
        is_list = self._like is not None
        if is_list and (type(entry.value), sources.signature(entry.value)) != (Tensor, self._like):
            self.give_up()
        self.has_written, self._slot.operands = True, (entry.position, self.slots)
        self.newest_element = entry.value
        with torch.set_grad_enabled(recorder.tracks_grad):
            self.history.add(entry.value.unsqueeze(self.dim))
        for copy, slot in self._copies if self.is_ring and not is_list else []:
            # In eager it is a view, and would show this write.
            if slot is None or world.assume(world.compute(operator.eq, slot, self._slot)):
                recorder.stale.add(recorder.recording.root(recorder.index(copy)))

    def _newest(self) -> tuple[Any, Any]:
        """The last entry, and its slot."""
        compute = self._world.compute
        slot = self._slot if self.has_written else compute(operator.sub, self._slot, 1)
        return compute(operator.sub, self.history.length, 1), slot

    def _as_view(self, copy: Tensor, slot: Any = None) -> Tensor:
        self._copies.append((copy, slot))
        return self._world.axes.as_view(copy)

    def _require(self, holds: Any) -> None:
        if self._world.recorder.mask is not None or not self._world.assume(holds):
            self.give_up()

    def element(self, position: Any) -> Tensor:
        world, compute = self._world, self._world.compute
        self._require(compute(is_inside, position, self.slots))
        entry = slot = compute(operator.mod, position, self.slots)
        if self.is_ring:
            entry = compute(_entry_in_ring, *self._newest(), slot, self.slots)
        else:
            self._require(compute(operator.lt, slot, self.history.length))
        index = world.axes.number(entry).reshape(1)
        copy = entries_at(world.axes, self.history.array, self.dim, index)
        return self._as_view(copy.squeeze(self.dim), slot)

    def entries_of(self, slots: Tensor, is_checked: bool = False) -> Tensor:
        """Where some slots are in the history."""
        if not self.is_ring or self._world.recorder.mask is not None:
            self.give_up()
        if not is_checked:
            self._world.measured.add(id(self.base))
            slots = torch.arange(self.slots.value, device=slots.device)[slots.reshape(-1)].reshape(
                slots.shape
            )
        number, (newest, newest_slot) = self._world.axes.number, self._newest()
        entries: Tensor = _entry_in_ring(
            number(newest, 1), number(newest_slot), slots, number(self.slots, 2)
        )
        return entries

    def window(self, start: Any, count: int) -> Tensor:
        """`count` slots that lie within the buffer. It may be a witness."""
        axes = self._world.axes
        slots = axes.number(start) + torch.arange(count)
        if self.is_ring:
            entries = self.entries_of(slots, is_checked=True)
        else:
            end = self._world.compute(operator.add, start, axes.real(count))
            self._require(self._world.compute(operator.le, end, self.history.length))
            entries = slots
        return self._as_view(entries_at(axes, self.history.array, self.dim, entries))

    def prefix(self, length: Scalar) -> Tensor:
        world = self._world
        if self.is_ring:
            world.hints.filled_in_order.add(self._read.path)
            raise RecordAgain
        self._require(world.compute(operator.le, length, self.history.length))
        axis = world.axes.of_length(length)
        return self._as_view(world.axes.take(self.history.array, self.dim, axis))


def is_inside(position: int, size: int) -> bool:
    return -size <= position < size


class Recalls:
    """The histories of a step's lists and buffers."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._world = buffers, buffers.world
        self.lists: dict[tuple[Buffer, int, bool], ListHistory] = {}
        self.buffers: dict[int, BufferHistory] = {}  # by the identity of the list or stand-in

    def of_list(self, buffer: Buffer, dim: int, stacks: bool) -> ListHistory:
        if (key := (buffer, dim, stacks)) not in self.lists:
            self.lists[key] = ListHistory(self._buffers, buffer, dim, stacks)
        return self.lists[key]

    def of_buffer(self, base: Any) -> BufferHistory | None:
        read = self._world.outside.get(id(base))
        if read is None or read.path not in self._world.hints.buffers:
            return None
        if id(base) not in self.buffers:
            self.buffers[id(base)] = BufferHistory(self._buffers, read)
        return self.buffers[id(base)]

    def element(self, buffer: Buffer, position: Any) -> Tensor:
        """Of a list that grows."""
        world, history = self._world, self.of_list(buffer, 0, True).catch_up()
        exists = world.compute(is_inside, position, history.length)
        is_taken = True if world.recorder.mask is None else world.recorder.mask
        if not world.assume(world.compute(operator.le, is_taken, exists)):
            raise IndexError(value_of(position))
        index = world.axes.number(world.compute(operator.mod, position, history.length))
        with torch.set_grad_enabled(world.recorder.tracks_grad):
            copy = entries_at(world.axes, history.array, 0, index.reshape(1)).squeeze(0)
        return world.axes.as_view(copy)
