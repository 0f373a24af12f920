"""Slices whose length changes with the step, and reads of histories; see tracing/axes.py."""

import operator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.tracing.axes import Axis, differs
from loopfuse._capture.tracing.histories import entries_at
from loopfuse._capture.tracing.recalls import ListPart, is_inside
from loopfuse._plan.scalars import Scalar, is_integer, sources_of, value_of, varies


def _start_of(start: Any, size: int) -> int:
    return slice(start, None).indices(size)[0]


def _stop_of(stop: Any, size: int) -> int:
    return slice(stop).indices(size)[1]


def _length_of(start: int, stop: int) -> int:
    return max(stop - start, 0)


def bounds_of(interpreter: Interpreter, part: slice, size: Any) -> tuple[Any, Any]:
    """The start and the length of a slice, as Python clips them."""
    world = interpreter.world
    is_plain = all(end is None or is_integer(value_of(end)) for end in (part.start, part.stop))
    if not is_plain or world.fix(part.step) not in (None, 1):
        raise differs("a slice with a step")
    stop = size if part.stop is None else world.compute(_stop_of, part.stop, size)
    if part.start is None or (not varies(part.start) and world.fix(part.start) == 0):
        return 0, stop
    start = world.compute(_start_of, part.start, size)
    return start, world.compute(_length_of, start, stop)


def _steady_length(interpreter: Interpreter, part: slice, length: Any, node: Any) -> int | None:
    """The length of a slice such as `x[-8:]` or `x[t - 8:t]`, unless it is cut short."""
    world = interpreter.world
    if not varies(length) or world.hints.fixes_sizes:
        return int(world.assume(length))
    start, stop = part.start, part.stop
    if varies(start) != varies(stop) or node in world.hints.masked:
        return None
    if not varies(start):
        from_end = value_of(start or 0) < 0
        if stop is None and from_end:
            stop = 0
        elif stop is None or from_end != (value_of(stop) < 0):
            return None
    if value_of(length) != value_of(stop) - value_of(start or 0):
        return None
    return int(world.assume(length, node))


def _window(interpreter: Interpreter, tensor: Tensor, dim: int, start: Any, count: int) -> Tensor:
    axes = interpreter.world.axes
    index = axes.number(start) + torch.arange(count)
    return entries_at(axes, interpreter.world.growing_tensors.array_behind(tensor, dim), dim, index)


def selection(interpreter: Interpreter, tensor: Tensor, dim: int, part: slice) -> Axis:
    world, size = interpreter.world, interpreter.world.axes.real(tensor.size(dim))
    start, length = bounds_of(interpreter, part, size)
    stop = length if start == 0 else world.compute(operator.add, start, length)
    is_whole = not world.axes.is_sized(tensor.size(dim))
    entries = tensor.size(dim) if is_whole else world.axes.axis_of(tensor, dim).whole
    return world.axes.of_interval(start, stop, tensor, entries)


def known_prefix(interpreter: Interpreter, tensor: Tensor, dim: int, part: Any) -> Axis | None:
    """The axis of a slice from the start that is as long as a history, as for attention weights."""
    axes = interpreter.world.axes
    if not isinstance(part, slice) or axes.is_sized(tensor.size(dim)) or not axes.all:
        return None
    interpreter.world.measured.add(id(tensor))
    start, length = bounds_of(interpreter, part, tensor.size(dim))
    axis = axes.known(length) if start == 0 else None
    return axis if axis is not None and axis.mask is None else None


def _select(interpreter: Interpreter, tensor: Tensor, dim: int, part: slice) -> Tensor:
    axes = interpreter.world.axes
    if axes.is_sized(tensor.size(dim)):
        axes.leading_axes(tensor)
        return axes.take(axes.put(tensor, dim), dim, selection(interpreter, tensor, dim, part))
    follows_start = varies(part.start) or part.start in sources_of(part.stop)
    if not (follows_start and varies(part.stop)):
        return axes.take(tensor, dim, selection(interpreter, tensor, dim, part))
    # One step's rows of a packed sequence. They become the leading rows of a batch.
    start, length = bounds_of(interpreter, part, tensor.size(dim))
    axis = axes.of_interval(0, length, tensor, value_of(length))
    index = axes.given_positions(start, axis.whole, tensor.size(dim) - 1)
    return axes.take(entries_at(axes, tensor, dim, index), dim, axis)


def take(interpreter: Interpreter, tensor: Tensor, dim: int, part: slice, node: Any) -> Tensor:
    """`tensor[..., part]`, if the slice or the size of that axis changes with the step."""
    world, axes = interpreter.world, interpreter.world.axes
    world.measured.add(id(tensor))
    is_selected = axes.is_sized(tensor.size(dim)) and axes.axis_of(tensor, dim).mask is not None
    start, length = bounds_of(interpreter, part, axes.real(tensor.size(dim)))
    if world.growing_tensors.is_version(tensor, dim) and world.assume(
        world.compute(operator.eq, length, axes.real(tensor.size(dim)))
    ):
        return world.growing_tensors.renew(tensor)  # a cache that has not reached its limit
    if value_of(length) == 0 and not world.hints.fixes_sizes:
        axes.use_selections()  # which may be empty
    count = None if is_selected else _steady_length(interpreter, part, length, node)
    if count is not None:
        copy = _window(interpreter, tensor, dim, start, count)
    elif is_selected or (world.hints.selects and not axes.is_sized(tensor.size(dim))):
        copy = _select(interpreter, tensor, dim, part)
    elif start == 0:
        copy = axes.take(
            world.growing_tensors.array_behind(tensor, dim), dim, axes.of_length(length)
        )
    else:
        copy = _window(interpreter, tensor, dim, start, axes.of_length(length).witness)
    interpreter.recorder.note_copy(copy, tensor)
    return axes.as_view(copy)


def element(interpreter: Interpreter, tensor: Tensor, dim: int, position: Any) -> Tensor:
    """`tensor.select(dim, position)`, if the size of that axis changes with the step."""
    world = interpreter.world
    size = world.axes.real(tensor.size(dim))
    if not world.assume(world.compute(is_inside, position, size)):
        raise IndexError(value_of(position))
    copy = _window(interpreter, tensor, dim, world.compute(operator.mod, position, size), 1)
    interpreter.recorder.note_copy(copy, tensor)
    return world.axes.as_view(copy).squeeze(dim)


def recall(interpreter: Interpreter, tensor: Tensor, entry: Any, node: Any) -> Tensor:
    """A slot or a slice of a buffer that has a history."""
    buffer = interpreter.recalls.of_buffer(tensor)
    assert buffer is not None
    if not isinstance(entry, slice):
        return buffer.element(entry)
    start, length = bounds_of(interpreter, entry, buffer.slots)
    if (count := _steady_length(interpreter, entry, length, node)) is not None:
        return buffer.window(start, count)
    if start == 0:
        return buffer.prefix(length)
    return buffer.window(start, interpreter.world.axes.of_length(length).witness)


def join(interpreter: Interpreter, elements: Any, dim: Any, stacks: bool, node: Any) -> Tensor:
    """`stack` or `cat` of a list that grows, or of a ListPart."""
    world, axes = interpreter.world, interpreter.world.axes
    is_part = isinstance(elements, ListPart)
    buffer = interpreter.buffers.growing(elements.items if is_part else elements)
    assert buffer is not None
    joined = interpreter.recalls.of_list(buffer, world.fix(dim), stacks)
    history = joined.catch_up()
    if not is_part:
        return history.all_entries().clone()
    part = slice(elements.start, elements.stop)
    first, length = bounds_of(interpreter, part, elements.length)
    if (count := _steady_length(interpreter, part, length, node)) is not None:
        size = count * joined.entries_each
    else:
        size = axes.of_length(world.compute(operator.mul, length, joined.entries_each)).witness
    start = world.compute(operator.mul, first, joined.entries_each)
    if not isinstance(start, Scalar) and size in axes.all:
        return axes.take(history.array, joined.dim, axes.all[size]).clone()
    return _window(interpreter, history.array, joined.dim, start, size)
