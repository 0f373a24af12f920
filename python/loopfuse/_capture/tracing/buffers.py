"""Tensors, lists and dicts that a step reads or writes at a position that moves, as `xs[t]`.

A long queue is a list that grows, and whose front moves. Its positions count from the front that it
had as the launch began.
"""

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.tracing import picks
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.reads import STACK_THEM, Read
from loopfuse._capture.tracing.world import USED_TOO_EARLY, World
from loopfuse._errors import PicksObject, Refusal
from loopfuse._plan import sources
from loopfuse._plan.extents import padded
from loopfuse._plan.places import MISSING, get_place
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar, choose, is_integer, is_late, value_of, varies
from loopfuse._plan.symbolic import PLAIN_TENSORS, example_of

LONGEST_LAG = 32  # each step of a lag is a carry, which the kernel copies at every step


@dataclass(eq=False)
class Entry:
    """The element of a buffer at one moving position."""

    position: Any
    mask: Any  # the condition under which the step uses it, or None for always
    found: Any = None  # the tensors that were there, if the step reads them
    parts: Sequence[Any] = ()  # of that, before the step could edit it; see `parts_in`
    value: Any = None  # what the step leaves there
    written: bool = False
    appended: bool = False


@dataclass(eq=False)
class Buffer:
    base: Any  # a tensor of the recording, or a container from outside
    dim: int = 0
    entries: dict[Any, Entry] = field(default_factory=dict)  # by position in the recorded step
    subscripts: set[Any] = field(default_factory=set)  # the expressions that reach it
    length: Any = None  # of a growing list, so far in the step
    first_length: Scalar | None = None
    front: Any = None  # of a queue that the step pops, likewise
    first_front: Scalar | None = None
    # How it grows: whether at the front, and into a copy under which name, if not in place.
    growth: set[tuple[bool, str]] = field(default_factory=set)
    is_indexed: bool = False
    is_table: bool = False  # whether Python numbers are read from it, before any step runs


class Buffers:
    def __init__(self, world: World) -> None:
        self.world, self.recorder = world, world.recorder
        self.all: dict[tuple[int, int], Buffer] = {}
        self.mask: Any = None
        self.short_windows: set[Any] = set()  # expressions that could be read element by element
        self.window_copies: set[int] = set()  # what those give, when they are

    def _buffer(self, base: Any, dim: int = 0) -> Buffer:
        return self.all.setdefault((id(base), dim), Buffer(base, dim))

    def _entry(self, buffer: Buffer, position: Any, size: int) -> tuple[Entry, int]:
        world, index = self.world, operator.index(value_of(position))
        if is_late(position):
            raise USED_TOO_EARLY.copy()
        if self.mask is not None and size > 0:
            index = max(-size, min(index, size - 1))  # the branch may not be taken at this step
        elif not -size <= index < size:
            raise IndexError(index)
        else:
            world.assume(world.compute(operator.lt, position, 0))
        return self._entry_at(buffer, position, index % size), index

    def _entry_at(self, buffer: Buffer, position: Any, key: Any) -> Entry:
        world, entry = self.world, buffer.entries.setdefault(key, Entry(position, self.mask))
        if entry.position is not position and not world.assume(
            world.compute(operator.eq, entry.position, position)
        ):
            raise Refusal(
                "two indices reach the same element at this step only",
                "start the loop after that step",
            )
        if entry.mask is not self.mask and (
            entry.mask is not None or not isinstance(buffer.base, Tensor)
        ):
            raise Refusal(
                "an element is used both inside and outside a branch",
                "read it into a variable before the `if`",
            )
        return entry

    def tensor_element(
        self, base: Tensor, dim: int, position: Any, node: Any, overwrites: bool
    ) -> Tensor:
        """`base.select(dim, position)`, as a tensor that the step may edit in place."""
        buffer = self._buffer(base, dim)
        buffer.subscripts.add(node)
        entry, index = self._entry(buffer, position, example_of(base.size(dim)))
        if entry.value is None:
            with self.recorder.outside_the_step(), torch.enable_grad():
                element = base.select(dim, index)
            if overwrites:
                entry.value = torch.zeros(element.shape, dtype=element.dtype, device=element.device)
            else:
                entry.value = entry.found = self.recorder.add_input(element)
        result: Tensor = entry.value
        # To autograd, each `xs[t]` in the step is a tensor of its own.
        is_own = self.recorder.differentiates or self._may_be_reshaped(base, node)
        return result.view_as(result) if is_own else result

    def _may_be_reshaped(self, base: Tensor, node: Any) -> bool:
        """Whether `xs[t].unsqueeze_(0)` is harmless. Autograd forbids some such edits."""
        if node is None or not self.world.hints.reshapes_elements:
            return False
        if (read := self.world.outside.get(id(base))) is None or read.real.requires_grad:
            return False
        self.world.tests.append((read, operator.attrgetter("requires_grad"), False))
        return True

    def split_window(self, base: Tensor, dim: int, start: Any, length: int, node: Any) -> Tensor:
        """`base.narrow(dim, start, length)`, so that each element can have its own lag."""
        positions = [self.world.compute(operator.add, start, offset) for offset in range(length)]
        elements = [self.tensor_element(base, dim, at, node, False) for at in positions]
        window = torch.stack(elements, dim)
        self.window_copies.add(self.recorder.index(window))
        for element in elements:
            self.recorder.note_copy(window, element)
        return window

    def growing(self, items: Any) -> Buffer | None:
        """The list's buffer, if steps append to it."""
        read = self.world.outside.get(id(items))
        if read is None or read.path not in self.world.hints.growing:
            return None
        buffer = self._buffer(items)
        if buffer.first_length is None:
            length = self.world.add_read(read, "len({parent})", "len", len(items))
            length.seen = buffer.length = buffer.first_length = Scalar(
                len(items), True, read=length.index
            )
            if read.path in self.world.hints.popped:
                buffer.front = buffer.first_front = Scalar(0, True)
        return buffer

    def front_of(self, buffer: Buffer) -> Any:
        """The position of a growing list's first element, or None while it has dropped none."""
        world, maxlen = self.world, getattr(buffer.base, "maxlen", None)
        if maxlen is None or buffer.front is not None:
            return buffer.front
        is_full = world.assume(world.compute(operator.ge, buffer.length, maxlen))
        return world.compute(operator.sub, buffer.length, maxlen) if is_full else None

    def drop_first(self, buffer: Buffer) -> None:
        world = self.world
        if buffer.front is None:
            world.hints.popped.add(world.outside[id(buffer.base)].path)
            raise RecordAgain
        buffer.growth.add((False, ""))
        buffer.front = world.compute(operator.add, buffer.front, 1)

    def is_base(self, value: Any) -> bool:
        """Whether the step appends to it, or indexes it at a position that moves."""
        picked = (read.parent for read in self.world.reads if isinstance(read.key, Scalar))
        is_picked_from = any(holder is not None and holder.real is value for holder in picked)
        return is_picked_from or any(buffer.base is value for buffer in self.all.values())

    def is_touched(self, items: Any) -> bool:
        return id(items) in self.world.measured or any(
            held == id(items) for held, _ in self.world.places
        )

    def append(self, items: Any, value: Any, in_front: bool = False, copied_to: str = "") -> None:
        world = self.world
        if (path := world.outside[id(items)].path) not in world.hints.growing:
            world.hints.growing.add(path)
            world.hints.is_outdated |= self.is_touched(items) or (id(items), 0) in self.all
        buffer = self.growing(items)
        assert buffer is not None
        buffer.growth.add((in_front, copied_to))
        # Under a mask the length may stand still, so the key counts the appends instead.
        key = len(items) + sum(entry.appended for entry in buffer.entries.values())
        buffer.entries[key] = Entry(
            buffer.length, self.mask, value=value, written=True, appended=True
        )
        added = 1 if self.mask is None else world.compute(choose, self.mask, 1, 0)
        buffer.length = world.compute(operator.add, buffer.length, added)
        if buffer.front is not None and getattr(items, "maxlen", None) is not None:
            size = world.compute(operator.sub, buffer.length, buffer.front)
            if world.assume(world.compute(operator.gt, size, items.maxlen)):
                self.drop_first(buffer)

    def _list_entry(self, items: Any, position: Any) -> tuple[Entry, int]:
        buffer = self.growing(items) or self._buffer(items)
        buffer.is_indexed = True
        if buffer.length is None:
            return self._entry(buffer, position, len(items))
        if self.world.assume(self.world.compute(operator.lt, position, 0)):
            position = self.world.compute(operator.add, buffer.length, position)
        return self._entry(buffer, position, value_of(buffer.length))

    def moves(self, items: Any, position: Any) -> bool:
        """Whether `items[position]` is a different element at each step."""
        if not is_integer(value_of(position)) or not self.world.is_outside(items):
            return False
        return varies(position) or (self.growing(items) is not None and value_of(position) < 0)

    def look_up(self, table: Any, position: Any) -> Any:
        """A number from a list or an array that the steps leave alone."""
        if self.mask is not None and self.world.hints.is_exported:
            position = self.world.compute(choose, self.mask, position, 0)  # valid at every step
        kind = type(table[value_of(position)])
        if not issubclass(kind, numbers.Real) and kind.__name__ != "bool":
            raise Refusal("the step takes an object from a NumPy array", "use an array of numbers")
        whole = Scalar(table, False, read=self.world.outside[id(table)].index)
        return self.world.compute(element_of_kind, whole, position, kind)

    def as_number(self, tensor: Tensor) -> Any:
        """The value, for every step, of a 0-d element of a tensor or list from outside."""
        for buffer in self.all.values() if tensor.dim() == 0 else []:
            read = self.world.outside.get(id(buffer.base))
            if read is None or not _holds_numbers(buffer, tensor) or self.world.may_be_mapped(read):
                continue
            for entry in buffer.entries.values():
                if entry.found is tensor:
                    buffer.is_table = True
                    with self.recorder.paused():
                        return self._number_at(read, entry.position)
        return None

    def _number_at(self, read: Read, position: Any) -> Any:
        table = Scalar(read.real, False, read=read.index)
        if not isinstance(read.real, Tensor):
            return self.world.compute(_integer_in_list, table, position)
        values = Scalar(read.real.tolist(), False, Tensor.tolist, (table,))
        return self.world.compute(operator.getitem, values, position)

    def list_element(self, items: Any, position: Any) -> Any:
        sample = (
            items[value_of(position)] if -len(items) <= value_of(position) < len(items) else None
        )
        if isinstance(sample, numbers.Real) and self.growing(items) is None:
            self._buffer(items).is_table = True
            return self.look_up(items, position)
        is_fixed = self.growing(items) is None and self.mask is None
        if is_fixed and not self.world.hints.fixes_sizes and (layout := _unequal_layout(items)):
            return self._unequal_element(items, position, *layout)
        entry, index = self._list_entry(items, position)
        if entry.value is None and not entry.written:
            leaves = pytree.tree_leaves(items[index])
            if any(type(leaf) not in PLAIN_TENSORS for leaf in leaves):
                if self.growing(items) is None and picks.can_pick(self.world, items, position):
                    del self._buffer(items).entries[index % len(items)]
                    return picks.pick(self.world, items, position, get_place)
                raise PicksObject("each step picks a different object from a list", STACK_THEM)
            self._stand_in(entry, items[index])
        return entry.value

    def _stand_in(self, entry: Entry, element: Any) -> None:
        entry.value = entry.found = pytree.tree_map(self.recorder.add_input, element)
        entry.parts = parts_in(entry.found)

    def _unequal_element(self, items: Any, position: Any, dim: int, size: int) -> Tensor:
        """Of the steps of a batch that shrinks or grows, as in a packed sequence."""
        world, axes = self.world, self.world.axes
        axes.use_selections()
        world.test(items, _unequal_layout)
        self._buffer(items).is_table = True
        read = world.outside[id(items)].index
        length = world.compute(_size_of_element, Scalar(items, False, read=read), position, dim)
        element = items[value_of(position)]
        axis = axes.of_interval(0, length, element, size)
        with self.recorder.outside_the_step():
            sample = padded(element.detach(), dim, axis.whole)
        source = sources.UnequalElements(sources.Base(read, None, 0), position, dim, axis.whole)
        return axes.as_view(axes.take(axes.given(sample, Role.SEQUENCE, source), dim, axis))

    def set_list_element(self, items: list[Any], position: Any, value: Any) -> None:
        entry, _ = self._list_entry(items, position)
        entry.value, entry.written = value, True

    def keyed_element(self, mapping: dict[Any, Any], key: Scalar) -> Any:
        """MISSING unless the step has put it there, or it is made of tensors."""
        buffer = self.all.get((id(mapping), 0))
        if buffer is None or key.value not in buffer.entries:
            leaves = pytree.tree_leaves(get_place(mapping, key.value))
            if self.mask is not None or {type(leaf) for leaf in leaves} != {Tensor}:
                return MISSING
        entry = self._entry_at(self._buffer(mapping), key, key.value)
        if entry.value is None and not entry.written:
            self._stand_in(entry, mapping[key.value])
        return entry.value

    def set_keyed_element(self, mapping: dict[Any, Any], key: Scalar, value: Any) -> None:
        entry = self._entry_at(self._buffer(mapping), key, key.value)
        entry.value, entry.written = value, True


def parts_in(tree: Any) -> list[Any]:
    """Its containers and its leaves."""
    if pytree.tree_is_leaf(tree):
        return [tree]
    children = pytree.tree_leaves(tree, is_leaf=lambda part: part is not tree)
    return [tree, *(part for child in children for part in parts_in(child))]


def _holds_numbers(buffer: Buffer, element: Tensor) -> bool:
    """A list of floats may well be one that steps write, so only one of positions counts."""
    is_fixed_list = isinstance(buffer.base, list | tuple) and buffer.length is None
    is_position = element.dtype in (torch.int32, torch.int64) and element.is_cpu
    return isinstance(buffer.base, Tensor) or (is_fixed_list and is_position)


def _integer_in_list(items: Any, position: int) -> int:
    return operator.index(items[position])


def _size_of_element(items: Any, position: int, dim: int) -> int:
    return int(items[position].size(dim))


def _unequal_layout(items: Any) -> tuple[int, int] | None:
    """If the elements shrink or grow along one axis: that axis, and the largest size."""
    first, last = (items[0], items[-1]) if items else (None, None)
    if type(first) is not Tensor or type(last) is not Tensor or first.shape == last.shape:
        return None
    if any(type(item) is not Tensor for item in items):
        return None
    kinds = {(item.dtype, item.device, item.layout, item.dim()) for item in items}
    columns = list(zip(*(item.shape for item in items), strict=False))
    dims = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1]
    if len(kinds) > 1 or len(dims) > 1:
        return None
    sizes = list(columns[dims[0]])
    is_last_chunk_short = len(set(sizes[:-1])) == 1
    is_monotonic = sorted(sizes) in (sizes, sizes[::-1])
    return (dims[0], max(sizes)) if is_monotonic and not is_last_chunk_short else None


def element_of_kind(items: Any, position: int, kind: type) -> Any:
    if type(items[position]) is not kind:
        raise TypeError("the elements differ in type")
    return items[position]
