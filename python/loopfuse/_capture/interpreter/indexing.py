"""Indexes tensors, at positions that may move with the step."""

import operator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import slicing
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate, plain, slice_parts
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.tracing.axes import differs
from loopfuse._capture.tracing.buffers import LONGEST_LAG
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan.scalars import Scalar, is_integer, is_late, value_of, varies
from loopfuse._plan.symbolic import example_of


def _axes_of(tensor: Tensor, index: list[Any]) -> dict[int, int]:
    """The first axis that each entry of an index addresses, by the entry's position."""

    def count(entry: Any) -> int:
        if isinstance(entry, Tensor) and entry.dtype == torch.bool:
            return entry.dim()
        return int(entry is not None and entry is not ... and not isinstance(entry, bool))

    dims = {}
    for position in filter(lambda position: count(index[position]), range(len(index))):
        if any(earlier is ... for earlier in index[:position]):
            dims[position] = tensor.dim() - sum(map(count, index[position:]))
        else:
            dims[position] = sum(map(count, index[:position]))
    return dims


def _moves(entry: Any) -> bool:
    return varies(entry) or (
        isinstance(entry, slice) and (varies(entry.start) or varies(entry.stop))
    )


def _is_sized(interpreter: Interpreter, tensor: Tensor, dim: int) -> bool:
    return 0 <= dim < tensor.dim() and interpreter.world.axes.is_sized(tensor.size(dim))


def _is_ragged(interpreter: Interpreter, tensor: Tensor, dim: int, entry: Any, node: Any) -> bool:
    """Whether the entry is left to slicing.py, since its length or its axis may change."""
    hints = interpreter.world.hints
    if _is_sized(interpreter, tensor, dim):
        return (isinstance(entry, slice) and not _selects_all([entry])) or is_integer(
            value_of(entry)
        )
    if not isinstance(entry, slice) or not _moves(entry):
        return False
    is_window = varies(entry.start) and varies(entry.stop)
    return not is_window or node in hints.masked or node in hints.gathered


def _window(interpreter: Interpreter, size: int, part: slice, node: Any) -> tuple[Any, int]:
    """The start and the constant length of a moving slice."""
    world = interpreter.world
    length = world.compute(operator.sub, part.stop, part.start)
    is_inside = part.step is None and world.assume(world.compute(operator.ge, part.start, 0))
    is_inside = is_inside and world.assume(length, node) > 0
    if not is_inside or value_of(part.stop) > size:
        if is_inside:  # the refusal holds only for steps that reach past the end
            world.assume(world.compute(operator.gt, part.stop, size))
        raise StepsDiffer(
            "a slice changes its length from step to step", "index single steps, or a window"
        )
    return part.start, value_of(length)


def _has_entries(key: Any) -> bool:
    """PyTorch takes a list with slices in it for a tuple."""
    if isinstance(key, list):
        return any(isinstance(entry, slice) for entry in key)
    return isinstance(key, tuple) and not isinstance(key, torch.Size)


def _as_index(interpreter: Interpreter, key: Any) -> list[Any]:
    entries = iterate(interpreter, key) if _has_entries(key) else [key]
    positions = [_as_position(interpreter, entry) for entry in entries]
    # Only the kernel knows a number from `.item()`, so there it has to be a tensor again.
    index = [
        as_tensor(interpreter, at, torch.int64) if is_late(at) and is_integer(at.value) else at
        for at in positions
    ]
    return [_valid_when_skipped(interpreter, entry) for entry in index]


def _valid_when_skipped(interpreter: Interpreter, entry: Any) -> Any:
    """A side that is not taken may be computed, and a solver or an export cannot redo the step."""
    recorder = interpreter.recorder
    is_position = isinstance(entry, Tensor) and entry.dtype is torch.int64
    has_no_second_try = recorder.hints.is_evaluation or recorder.hints.is_exported
    if not (is_position and recorder.sides and has_no_second_try):
        return entry
    return recorder.where_taken(recorder.sides, entry, torch.zeros_like(entry))


def _moving_list(interpreter: Interpreter, entry: Any) -> list[Any] | None:
    """The positions in a list such as `[t]` or `[t - 1, t + 1]`."""
    if type(entry) is not list or interpreter.world.is_outside(entry):
        return None
    is_moving = any(map(varies, entry)) and all(is_integer(value_of(item)) for item in entry)
    return entry if is_moving else None


def _with_moving_lists(interpreter: Interpreter, key: Any) -> Any:
    """The key with a slice or a tensor for each. A slice is cheaper, but would be a view."""
    entries = key if type(key) is tuple and not interpreter.world.is_outside(key) else (key,)
    if not any(_moving_list(interpreter, entry) for entry in entries):
        return key
    world = interpreter.world
    is_only_array = sum(not isinstance(e, slice) and e is not ... for e in entries) == 1

    def replaced(entry: Any) -> Any:
        if (positions := _moving_list(interpreter, entry)) is None:
            return entry
        first = positions[0]
        is_like_slice = len(positions) == 1 and is_only_array and not is_late(first)
        if is_like_slice and world.assume(world.compute(operator.ge, first, 0)):
            return slice(first, world.compute(operator.add, first, 1))
        return torch.stack([as_tensor(interpreter, at, torch.int64) for at in positions])

    return tuple(map(replaced, entries))


def _as_position(interpreter: Interpreter, entry: Any) -> Any:
    """An element of a tensor of integers, as in `for t in torch.arange(n)`, indexes like one."""
    if isinstance(entry, slice):
        parts = [_as_position(interpreter, part) for part in slice_parts(interpreter, entry)]
        for position, part in enumerate(parts):
            if isinstance(part, Tensor) and any(map(varies, parts)):
                parts[position] = interpreter.mirrors.of(part, may_be_fixed=True) or part
        return slice(*parts)
    if isinstance(entry, Tensor) and entry.dtype in (torch.int32, torch.int64):
        return interpreter.mirrors.of(entry) or entry
    return entry


def _selects_all(index: list[Any]) -> bool:
    return all(
        e is ... or (isinstance(e, slice) and e.start is e.stop is e.step is None) for e in index
    )


def _locate(
    interpreter: Interpreter, tensor: Tensor, index: list[Any], node: Any, overwrites: bool
) -> tuple[Tensor, list[Any]]:
    """Take the moving entries out of an index: what they select, and the rest of the index."""
    dims = _axes_of(tensor, index)
    ragged = [p for p, dim in dims.items() if _is_ragged(interpreter, tensor, dim, index[p], node)]
    moving = [p for p in dims if _moves(index[p]) and p not in ragged]
    is_gathered = node in interpreter.world.hints.gathered
    if ragged and (is_gathered or not moving):
        return tensor, index
    if not moving:
        return tensor, _without_value_reads(index)
    position, dim = moving[0], dims[moving[0]]
    entry, before, after = index[position], index[:position], index[position + 1 :]
    if not isinstance(entry, slice) and not is_integer(entry.value):
        raise Refusal(
            "an index that changes from step to step is no integer", "convert it with `int`"
        )
    if is_gathered:
        return tensor, _gathering(interpreter, index)
    is_target, overwrites = overwrites, overwrites and _selects_all(before + after)
    if not isinstance(entry, slice):
        element = interpreter.buffers.tensor_element(tensor, dim, entry, node, overwrites)
        return _locate(interpreter, element, before + after, node, False)
    start, length = _window(interpreter, example_of(tensor.size(dim)), entry, node)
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
    if any(isinstance(entry, Tensor | list) for entry in index):
        raise StepsDiffer(
            "a tensor that changes is indexed both by the step and by a tensor",
            "index it by one position at a time, as in `x[i][j]`",
        )
    if sum(map(varies, index)) > 1:
        raise Refusal(
            "a tensor that changes is indexed at two positions that move",
            "index it by one position at a time, as in `x[i][j]`",
        )
    index = [as_tensor(interpreter, e, torch.int64).reshape(1) if varies(e) else e for e in index]
    return [_valid_when_skipped(interpreter, entry) for entry in index]


def _gathered_axis(tensor: Tensor, index: list[Any]) -> int:
    """Where the one-element index tensor leaves its axis in the result."""
    position = next(i for i, entry in enumerate(index) if isinstance(entry, Tensor))
    named = sum(entry is not None and entry is not ... for entry in index)
    skipped = tensor.dim() - named if any(entry is ... for entry in index[:position]) else 0
    return skipped + sum(isinstance(entry, slice) or entry is None for entry in index[:position])


def _first_ragged(
    interpreter: Interpreter, tensor: Tensor, index: list[Any], node: Any
) -> tuple[int, int] | None:
    """Its position in the index, and its axis."""
    dims = _axes_of(tensor, index).items()
    return next((p for p in dims if _is_ragged(interpreter, tensor, p[1], index[p[0]], node)), None)


def _without(index: list[Any], position: int) -> list[Any]:
    """The rest of an index, once the entry at that position has been applied."""
    stays = [slice(None)] if isinstance(index[position], slice) else []
    return [*index[:position], *stays, *index[position + 1 :]]


def _plain_index(
    interpreter: Interpreter, element: Tensor, index: list[Any], original: list[Any]
) -> tuple[Any, int | None]:
    """The index for PyTorch, and the axis that gathering adds to the result."""
    is_added = [isinstance(e, Tensor) and not any(e is old for old in original) for e in index]
    axis = _gathered_axis(element, index) if any(is_added) else None
    return plain(interpreter, tuple(index)), axis


def through_history(interpreter: Interpreter, tensor: Any, dim: Any, index: Any) -> tuple[Any, ...]:
    """The arguments of `gather` or `index_select`, for a tensor that may have a history."""
    buffer = interpreter.recalls.of_buffer(tensor)
    if buffer is None or interpreter.world.fix(dim) % tensor.dim() != buffer.dim:
        return tensor, dim, index
    slots = torch.arange(buffer.slots.value, device=index.device).index_select(0, index.reshape(-1))
    return buffer.history.array, dim, buffer.entries_of(slots.reshape(index.shape))


def _recall(
    interpreter: Interpreter, tensor: Tensor, index: list[Any], node: Any
) -> tuple[Tensor, list[Any]]:
    """If the tensor has a history: what the index reads of it, and the rest of the index."""
    if (buffer := interpreter.recalls.of_buffer(tensor)) is None:
        return tensor, index
    positions = [position for position, dim in _axes_of(tensor, index).items() if dim == buffer.dim]
    entry = index[positions[0]] if positions else ...
    if isinstance(entry, Tensor) and entry.dtype in (torch.int32, torch.int64):
        position = positions[0]
        entries = buffer.entries_of(entry)
        return buffer.history.array, [*index[:position], entries, *index[position + 1 :]]
    is_basic = isinstance(entry, slice) or is_integer(value_of(entry))
    if not is_basic or _selects_all([entry]):
        buffer.give_up()
    return slicing.recall(interpreter, tensor, entry, node), _without(index, positions[0])


def _read(interpreter: Interpreter, tensor: Tensor, original: list[Any], node: Any) -> Tensor:
    element, index = _locate(interpreter, tensor, original, node, overwrites=False)
    if (ragged := _first_ragged(interpreter, element, index, node)) is not None:
        position, dim = ragged
        if isinstance(index[position], slice):
            part = slicing.take(interpreter, element, dim, index[position], node)
        else:
            part = slicing.element(interpreter, element, dim, index[position])
        rest = _without(index, position)
        return part if _selects_all(rest) else _read(interpreter, part, rest, node)
    if element is not tensor and _selects_all(index):
        return element
    key, axis = _plain_index(interpreter, element, index, original)
    if axis is None:
        return element[key]
    result = element[key].squeeze(axis)
    interpreter.recorder.note_copy(result, element)
    interpreter.gathered_views.append(interpreter.recorder.index(result))
    return result


def _is_plain(interpreter: Interpreter, tensor: Tensor, key: Any) -> bool:
    """Whether the key is one object that PyTorch can take as it is."""
    is_fixed = isinstance(key, list | torch.Size) and not _has_entries(key)
    return is_fixed and interpreter.recalls.of_buffer(tensor) is None


def get_item(interpreter: Interpreter, tensor: Tensor, key: Any, node: Any) -> Tensor:
    if (simpler := _with_moving_lists(interpreter, key)) is not key:
        return get_item(interpreter, tensor, simpler, node).clone()
    if _is_plain(interpreter, tensor, key):
        return tensor[plain(interpreter, key)]
    return _read(
        interpreter, *_recall(interpreter, tensor, _as_index(interpreter, key), node), node
    )


def _write(
    interpreter: Interpreter, tensor: Tensor, original: list[Any], value: Any, node: Any
) -> None:
    element, index = _locate(interpreter, tensor, original, node, overwrites=True)
    if (ragged := _first_ragged(interpreter, element, index, node)) is not None:
        position, dim = ragged
        axes = interpreter.world.axes
        if (
            leading := slicing.known_prefix(interpreter, element, dim, index[position])
        ) is not None:
            part = axes.take(element, dim, leading).clone()
            _write(interpreter, part, _without(index, position), value, node)
            element.copy_(axes.put_leading(part, dim, element))
            return
        axes.use_selections()
        if not isinstance(index[position], slice) or _is_sized(interpreter, element, dim):
            raise differs("a tensor that the step assigns to")
        axis = slicing.selection(interpreter, element, dim, index[position])
        if axis.whole != element.size(dim):
            raise differs("a slice that the step assigns to")
        part = axes.take(element, dim, axis).clone()
        _write(interpreter, part, _without(index, position), value, node)
        element.copy_(axes.put(part, dim, element))
        return
    key, axis_added = _plain_index(interpreter, element, index, original)
    if isinstance(value, Scalar):
        value = as_tensor(interpreter, value, element.dtype)
    if axis_added is not None and isinstance(value, Tensor):
        shape = element[key].squeeze(axis_added).shape
        value = value.to(element.dtype).expand(shape).unsqueeze(axis_added)
    element[key] = plain(interpreter, value)


def set_item(interpreter: Interpreter, tensor: Tensor, key: Any, value: Any, node: Any) -> None:
    key = _with_moving_lists(interpreter, key)
    if _is_plain(interpreter, tensor, key):
        if isinstance(value, Scalar):
            value = as_tensor(interpreter, value, tensor.dtype)
        tensor[plain(interpreter, key)] = plain(interpreter, value)
        return
    _write(interpreter, tensor, _as_index(interpreter, key), value, node)
    if (buffer := interpreter.recalls.of_buffer(tensor)) is not None:
        buffer.note_write()
