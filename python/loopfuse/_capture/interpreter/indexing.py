"""Indexes tensors, at positions that may move with the step."""

import operator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate, plain, slice_parts
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.tracing.buffers import LONGEST_LAG
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan.scalars import Scalar, is_integer, value_of, varies


def _moving_axis(tensor: Tensor, index: list[Any]) -> tuple[int, int] | None:
    """The first entry of an index that changes with the step, and the axis that it addresses."""

    def axes(entry: Any) -> int:
        if isinstance(entry, Tensor) and entry.dtype == torch.bool:
            return entry.dim()
        return int(entry is not None and entry is not ... and not isinstance(entry, bool))

    for position, entry in enumerate(index):
        if varies(entry) or (
            isinstance(entry, slice) and (varies(entry.start) or varies(entry.stop))
        ):
            if any(earlier is ... for earlier in index[:position]):
                return position, tensor.dim() - sum(map(axes, index[position:]))
            return position, sum(map(axes, index[:position]))
    return None


def _window(interpreter: Interpreter, size: int, part: slice) -> tuple[Any, int]:
    """The start and the constant length of a moving slice."""
    world = interpreter.world
    is_inside = part.step is None and part.start is not None and part.stop is not None
    if is_inside:
        length = world.compute(operator.sub, part.stop, part.start)
        is_inside = (
            world.assume(world.compute(operator.ge, part.start, 0)) and world.assume(length) > 0
        )
    if not is_inside or value_of(part.stop) > size:
        if is_inside:  # the refusal holds only for steps that reach past the end
            world.assume(world.compute(operator.gt, part.stop, size))
        raise StepsDiffer(
            "a slice changes its length from step to step", "index single steps, or a window"
        )
    return part.start, value_of(length)


def _as_index(interpreter: Interpreter, key: Any) -> list[Any]:
    is_tuple = isinstance(key, tuple) and not isinstance(key, torch.Size)
    entries = iterate(interpreter, key) if is_tuple else [key]
    return [_as_position(interpreter, entry) for entry in entries]


def _as_position(interpreter: Interpreter, entry: Any) -> Any:
    """An element of a tensor of integers, as in `for t in torch.arange(n)`, indexes like one."""
    if isinstance(entry, slice):
        return slice(*(_as_position(interpreter, part) for part in slice_parts(interpreter, entry)))
    if isinstance(entry, Tensor) and entry.dtype in (torch.int32, torch.int64):
        return interpreter.buffers.as_number(entry) or entry
    return entry


def _selects_all(index: list[Any]) -> bool:
    return all(
        e is ... or (isinstance(e, slice) and e.start is e.stop is e.step is None) for e in index
    )


def _locate(
    interpreter: Interpreter, tensor: Tensor, index: list[Any], node: Any, overwrites: bool
) -> tuple[Tensor, list[Any]]:
    """Take the moving entries out of an index: what they select, and the rest of the index."""
    if (moving := _moving_axis(tensor, index)) is None:
        return tensor, _without_value_reads(index)
    position, dim = moving
    entry, before, after = index[position], index[:position], index[position + 1 :]
    if not isinstance(entry, slice) and not is_integer(entry.value):
        raise Refusal(
            "an index that changes from step to step is no integer", "convert it with `int`"
        )
    if node in interpreter.world.hints.gathered:
        return tensor, _gathering(interpreter, index)
    is_target, overwrites = overwrites, overwrites and _selects_all(before + after)
    if not isinstance(entry, slice):
        element = interpreter.buffers.tensor_element(tensor, dim, entry, node, overwrites)
        return _locate(interpreter, element, before + after, node, False)
    start, length = _window(interpreter, tensor.size(dim), entry)
    if length == 1:
        element = interpreter.buffers.tensor_element(
            tensor, dim, start, node, overwrites
        ).unsqueeze(dim)
    elif node in interpreter.world.hints.split_windows and not is_target:
        element = interpreter.buffers.split_window(tensor, dim, start, length, node)
    else:
        if length <= LONGEST_LAG and not is_target:
            interpreter.buffers.short_windows.add(node)
        windows = tensor.unfold(dim, length, 1)
        element = interpreter.buffers.tensor_element(windows, dim, start, node, False).movedim(
            -1, dim
        )
        interpreter.recorder.freeze(element)
    return _locate(interpreter, element, [*before, slice(None), *after], node, False)


def _without_value_reads(index: list[Any]) -> list[Any]:
    """PyTorch would turn a 0-d index into a Python number, but it can be gathered with."""
    arrays: list[Any] = [entry for entry in index if isinstance(entry, Tensor | list)]
    if (
        len(arrays) != 1
        or getattr(arrays[0], "shape", None) != ()
        or arrays[0].dtype != torch.int64
    ):
        return index
    return [entry.reshape(1) if entry is arrays[0] else entry for entry in index]


def _gathering(interpreter: Interpreter, index: list[Any]) -> list[Any]:
    """The index with tensors for its moving entries, for a tensor that changes as well."""
    if any(
        isinstance(e, Tensor | list)
        or (isinstance(e, slice) and (varies(e.start) or varies(e.stop)))
        for e in index
    ):
        raise StepsDiffer(
            "a tensor that changes is sliced at a position that moves",
            "keep the window in a variable, and shift it with torch.cat",
        )
    if sum(map(varies, index)) > 1:
        raise Refusal(
            "a tensor that changes is indexed at two positions that move",
            "index it by one position at a time, as in `x[i][j]`",
        )
    return [as_tensor(interpreter, e, torch.int64).reshape(1) if varies(e) else e for e in index]


def _gathered_axis(tensor: Tensor, index: list[Any]) -> int:
    """Where the one-element index tensor leaves its axis in the result."""
    position = next(i for i, entry in enumerate(index) if isinstance(entry, Tensor))
    named = sum(entry is not None and entry is not ... for entry in index)
    skipped = tensor.dim() - named if any(entry is ... for entry in index[:position]) else 0
    return skipped + sum(isinstance(entry, slice) or entry is None for entry in index[:position])


def _resolve(
    interpreter: Interpreter, tensor: Tensor, key: Any, node: Any, overwrites: bool
) -> tuple[Tensor, Any, int | None]:
    """What to index, with which plain index, and the axis that gathering adds to the result."""
    original = _as_index(interpreter, key)
    element, index = _locate(interpreter, tensor, original, node, overwrites)
    is_added = [isinstance(e, Tensor) and not any(e is old for old in original) for e in index]
    axis = _gathered_axis(element, index) if any(is_added) else None
    is_whole_key = element is tensor and axis is None and not isinstance(key, tuple)
    return element, plain(interpreter, key if is_whole_key else tuple(index)), axis


def get_item(interpreter: Interpreter, tensor: Tensor, key: Any, node: Any) -> Tensor:
    element, index, axis = _resolve(interpreter, tensor, key, node, overwrites=False)
    if element is not tensor and _selects_all(index):
        return element
    if axis is None:
        return element[index]
    result = element[index].squeeze(axis)
    interpreter.recorder.note_copy(result, element)
    return result


def set_item(interpreter: Interpreter, tensor: Tensor, key: Any, value: Any, node: Any) -> None:
    element, index, axis = _resolve(interpreter, tensor, key, node, overwrites=True)
    if isinstance(value, Scalar):
        value = as_tensor(interpreter, value, element.dtype)
    if axis is not None and isinstance(value, Tensor):
        value = value.to(element.dtype).expand(element[index].squeeze(axis).shape).unsqueeze(axis)
    element[index] = plain(interpreter, value)
