"""Runs PyTorch's own functions under the recorder, and indexes tensors by the step."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._capture import containers, objects
from loopfuse._capture.scalars import Scalar, is_integer, value_of, varies
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._recording import SPLITS_TIES, tensors_in
from loopfuse._rewrite.origins import is_library_code

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter

# These see or change something that the ATen calls do not show.
UNRECORDED = {
    "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad",
    "requires_grad_", "detach_", "tolist", "numpy", "data_ptr", "storage", "untyped_storage",
    "storage_offset", "stride", "is_contiguous", "is_set_to", "set_", "resize_", "resize_as_",
    "apply_", "map_", "map2_", "share_memory_", "is_shared", "is_inference", "as_subclass",
    "pin_memory", "record_stream", "rename_", "refine_names", "from_numpy", "frombuffer",
    "from_file", "as_strided", "as_strided_", "dim_order", "equal", "allclose",
}  # fmt: skip
_METADATA = {
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_sparse", "is_meta",
    "is_nested", "is_quantized", "T", "mT", "real",
}  # fmt: skip
# Functions that accept a 0-d tensor wherever they accept a number after their first argument.
_TAKE_NUMBERS = {
    "add", "sub", "mul", "div", "true_divide", "multiply", "divide", "subtract", "clamp", "clip",
    "clamp_min", "clamp_max", "lerp", "masked_fill", "fill", "lt", "le", "gt", "ge", "eq", "ne",
    "where", "heaviside",
}  # fmt: skip
# Whether these give a view or a copy depends on strides.
_COPY_IF_STRIDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_DATA_EDITS = {
    "masked_fill_", "clamp_", "clamp_min_", "clamp_max_", "clip_", "fill_", "zero_", "add_", "sub_",
    "mul_", "div_", "round_", "floor_", "sign_",
}  # fmt: skip
_IGNORE_SHAPES = (Tensor.to, Tensor.type_as, Tensor.dim)
_FILLED = {
    "full": 1,
    "full_like": 1,
    "new_full": 2,
    "tensor": 0,
    "as_tensor": 0,
    "new_tensor": 1,
    "scalar_tensor": 0,
}


def advice_on_unrecorded(name: str) -> str:
    if name in ("numpy", "from_numpy", "tolist", "__array__"):
        return "compute with PyTorch's functions, and convert the results after the loop"
    if name in ("retain_grad", "register_hook"):
        return f"append the tensor to a list, and call `{name}` on the elements after the loop"
    if name in ("backward", "grad", "requires_grad_"):
        return "write that derivative out as a formula, or take it after the loop"
    if name in ("equal", "allclose"):
        return "compare elementwise, and choose with torch.where"
    return f"call `{name}` before or after the loop"


def as_tensor(run: "Interpreter", number: Any, dtype: torch.dtype) -> Tensor:
    """A 0-d input that holds the number, so that another value needs no other kernel."""
    if not isinstance(number, Scalar):
        return torch.full((), number, dtype=dtype)
    recorder = run.recorder
    with recorder.paused():
        sample = torch.tensor(number.value, dtype=dtype)
    stand_in = recorder.add_input(sample)
    recorder.numbers[recorder.index(stand_in)] = number
    return stand_in


def _numbers_to_tensors(run: "Interpreter", values: list[Any]) -> list[Any]:
    peers = [value for value in values if isinstance(value, Tensor)]
    if not peers:
        return values
    peer = next((tensor for tensor in peers if tensor.is_floating_point()), peers[0])

    def convert(number: Scalar) -> Any:
        if peer.is_floating_point():
            return as_tensor(run, number, peer.dtype)
        run.world.assume_type(number)
        dtype = torch.result_type(peer, number.value)
        if dtype.is_floating_point or dtype is torch.bool:
            return as_tensor(run, number, dtype)
        # The number need not fit a narrow integer, but must not widen the result.
        return as_tensor(run, number, torch.int64) if peer.dim() or dtype is torch.int64 else number

    return [convert(value) if isinstance(value, Scalar) else value for value in values]


def call_native(
    run: "Interpreter",
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    takes_numbers: bool = False,
) -> Any:
    """Call code that is known to touch nothing but its arguments."""
    values = [*args, *kwargs.values()]
    if takes_numbers or (
        any(map(varies, values))
        and function in (operator.pow, operator.ipow, torch.pow, Tensor.pow)
    ):
        values = _numbers_to_tensors(run, values)
    values = containers.plain(run, values)
    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if function not in _IGNORE_SHAPES:  # `y.expand_as(xs)` leaves no call that shows `xs`
        run.world.measured.update(id(value) for value in values if isinstance(value, Tensor))
    return result


def _fill(
    run: "Interpreter", function: Any, args: tuple[Any, ...], kwargs: Any, position: int
) -> Any:
    """`torch.full(shape, t)` and its kin, for a number that is an input."""
    in_list = isinstance(args[position], list)
    number = args[position][0] if in_list else args[position]
    sample = [number.value] if in_list else number.value
    shaped = call_native(run, function, (*args[:position], sample, *args[position + 1 :]), kwargs)
    run.world.assume_type(number)
    is_exact = shaped.is_floating_point() or type(value_of(number)) is not float
    dtype = shaped.dtype if is_exact else torch.float64
    value = as_tensor(run, number, dtype).to(shaped.device, shaped.dtype)
    return value.expand(shaped.shape).clone()


def owner_of_data(run: "Interpreter", value: Any) -> Tensor | None:
    """The tensor whose `.data` the value is, if any."""
    return run.data_of.get(run.recorder.index(value)) if isinstance(value, Tensor) else None


def call_torch(
    run: "Interpreter",
    function: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    node: Any,
) -> Any:
    """Call a function of PyTorch, or a method of the tensor `args[0]`."""
    if name in UNRECORDED or (name.startswith("__") and name not in ("__init__", "__call__")):
        raise Refusal(
            f"`{name}` reads or changes a tensor in a way that cannot be recorded",
            advice_on_unrecorded(name),
        )
    if kwargs.get("requires_grad"):
        raise Refusal(
            "the step makes a tensor that requires a gradient",
            "leave out `requires_grad`, or make the tensor before the loop",
        )
    if name in _DATA_EDITS and (owner := owner_of_data(run, args[0])) is not None:
        others = tensors_in([*args[1:], *kwargs.values()])
        if run.recorder.is_unsaved(owner) and not any(t.is_floating_point() for t in others):
            with torch.no_grad():  # then `x.data.clamp_(...)` is no different from this
                call_torch(run, function, name, (owner, *args[1:]), kwargs, node)
            return args[0]
    if name == "item":
        return number_in(run, args[0])
    if (
        name == "one_hot"
        and (classes := run.world.fix((*args, kwargs.get("num_classes", -1))[1])) > 0
    ):
        # Whole, because its parts read the largest index to check it.
        return run.recorder.record(torch.ops.aten.one_hot.default, args[0], classes)
    if name in _FILLED and len(args) > _FILLED[name]:
        number = args[_FILLED[name]]
        if isinstance(number, Scalar) or (
            type(number) is list and len(number) == 1 and varies(number[0])
        ):
            return _fill(run, function, args, kwargs, _FILLED[name])
    if name in ("select", "narrow") and len(args) > 2 and varies(args[2]) and not kwargs:
        dim = run.world.fix(args[1]) % args[0].dim()
        end = [run.world.compute(operator.add, args[2], size) for size in args[3:]]
        return get_item(
            run, args[0], (slice(None),) * dim + (slice(args[2], *end) if end else args[2],), node
        )
    takes_numbers = name.removesuffix("_") in _TAKE_NUMBERS and kwargs.keys() <= {
        "other",
        "min",
        "max",
    }
    if takes_numbers and name.startswith(("clamp", "clip")):
        # The tensor overloads take no mix of numbers and tensors, and split gradients differently.
        if any(map(varies, (*args, *kwargs.values()))):
            return _clamp_by_step(run, function, name, args, kwargs)
        takes_numbers = False
    result = call_native(run, function, args, kwargs, takes_numbers)
    if name in _COPY_IF_STRIDED or "memory_format" in kwargs:
        involved = tensors_in([*args, result])
        run.recorder.layout_dependent.update(map(run.recorder.index, involved))
    return result


def _clamp_by_step(
    run: "Interpreter", function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`clamp` with a number that changes from step to step, and so has to be a tensor."""
    x = args[0]
    bounds = [_bound(run, x, arg) for arg in args[1:]]
    named = {key: _bound(run, x, arg) for key, arg in kwargs.items()}
    if SPLITS_TIES and name.endswith("_"):
        raise Refusal(f"a bound of `{name}` changes from step to step", f"use `{name[:-1]}`")
    result = call_native(run, function, (x, *bounds), named)
    # A value on a bound gets half of the gradient if the bound is a tensor, but none if a number.
    for bound in tensors_in([*bounds, *named.values()]) if SPLITS_TIES else []:
        result = torch.where(result == bound, result.detach(), result)
    return result


def _bound(run: "Interpreter", tensor: Tensor, bound: Any) -> Any:
    if not isinstance(bound, Scalar | int | float):
        return bound
    return as_tensor(run, bound, tensor.dtype).to(tensor.device)


def number_in(run: "Interpreter", tensor: Tensor) -> Scalar:
    """`tensor.item()`. The plan refuses it later unless the tensor is the same at every step."""
    if (number := run.buffers.as_number(tensor)) is not None:
        return number
    with run.recorder.paused():
        value = tensor.item()
    scalar = Scalar(value, False, tensor=run.recorder.index(tensor))
    run.world.extracted.append((scalar, run.recorder.line))
    return scalar


def tensor_attribute(run: "Interpreter", tensor: Tensor, name: str) -> Any:
    if name == "data":
        # With gradients off there is nothing to cut, and the core follows edits through an alias.
        data = tensor.detach() if run.recorder.tracks_grad else tensor.view_as(tensor)
        run.data_of[run.recorder.index(data)] = tensor
        return data
    if name in _METADATA:
        if name == "shape":
            run.world.measured.add(id(tensor))
        return getattr(tensor, name)
    read = run.world.outside.get(id(tensor))
    is_own = read is not None and name in vars(read.real)
    if callable(getattr(Tensor, name, None)) and not is_own:
        method = run.world.read(Tensor, name)
        if isinstance(method, FunctionType) and not is_library_code(method):
            return objects.Bound(method, tensor)  # the user has added it to the class
        run.world.pin(method)
        return objects.Bound(name, tensor)
    if read is not None and not hasattr(Tensor, name):
        run.world.tests.append((read, lambda real: hasattr(real, name), hasattr(read.real, name)))
        if not hasattr(read.real, name):
            raise AttributeError(name)
    elif not hasattr(tensor, name) and not run.recorder.is_input(tensor):
        raise AttributeError(name)
    raise Refusal(
        f"the step reads `{name}` of a tensor",
        "read it before the loop, or use the tensor without it",
    )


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


def _window(run: "Interpreter", size: int, part: slice) -> tuple[Any, int]:
    """The start and the constant length of a moving slice."""
    world = run.world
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


def _as_index(run: "Interpreter", key: Any) -> list[Any]:
    is_tuple = isinstance(key, tuple) and not isinstance(key, torch.Size)
    entries = containers.iterate(run, key) if is_tuple else [key]
    return [_as_position(run, entry) for entry in entries]


def _as_position(run: "Interpreter", entry: Any) -> Any:
    """An element of a tensor of integers, as in `for t in torch.arange(n)`, indexes like one."""
    if isinstance(entry, slice):
        return slice(*(_as_position(run, part) for part in containers.slice_parts(run, entry)))
    if isinstance(entry, Tensor) and entry.dtype in (torch.int32, torch.int64):
        return run.buffers.as_number(entry) or entry
    return entry


def _selects_all(index: list[Any]) -> bool:
    return all(
        e is ... or (isinstance(e, slice) and e.start is e.stop is e.step is None) for e in index
    )


def _locate(
    run: "Interpreter", tensor: Tensor, index: list[Any], node: Any, overwrites: bool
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
    if node in run.world.hints.gathered:
        return tensor, _gathering(run, index)
    overwrites = overwrites and _selects_all(before + after)
    if not isinstance(entry, slice):
        element = run.buffers.tensor_element(tensor, dim, entry, node, overwrites)
        return _locate(run, element, before + after, node, False)
    start, length = _window(run, tensor.size(dim), entry)
    if length == 1:
        element = run.buffers.tensor_element(tensor, dim, start, node, overwrites).unsqueeze(dim)
    else:
        windows = tensor.unfold(dim, length, 1)
        element = run.buffers.tensor_element(windows, dim, start, node, False).movedim(-1, dim)
        run.recorder.freeze(element)
    return _locate(run, element, [*before, slice(None), *after], node, False)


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


def _gathering(run: "Interpreter", index: list[Any]) -> list[Any]:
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
    return [as_tensor(run, e, torch.int64).reshape(1) if varies(e) else e for e in index]


def _gathered_axis(tensor: Tensor, index: list[Any]) -> int:
    """Where the one-element index tensor leaves its axis in the result."""
    position = next(i for i, entry in enumerate(index) if isinstance(entry, Tensor))
    named = sum(entry is not None and entry is not ... for entry in index)
    skipped = tensor.dim() - named if any(entry is ... for entry in index[:position]) else 0
    return skipped + sum(isinstance(entry, slice) or entry is None for entry in index[:position])


def _resolve(
    run: "Interpreter", tensor: Tensor, key: Any, node: Any, overwrites: bool
) -> tuple[Tensor, Any, int | None]:
    """What to index, with which plain index, and the axis that gathering adds to the result."""
    original = _as_index(run, key)
    element, index = _locate(run, tensor, original, node, overwrites)
    is_added = [isinstance(e, Tensor) and not any(e is old for old in original) for e in index]
    axis = _gathered_axis(element, index) if any(is_added) else None
    is_whole_key = element is tensor and axis is None and not isinstance(key, tuple)
    return element, containers.plain(run, key if is_whole_key else tuple(index)), axis


def get_item(run: "Interpreter", tensor: Tensor, key: Any, node: Any) -> Tensor:
    element, index, axis = _resolve(run, tensor, key, node, overwrites=False)
    if element is not tensor and _selects_all(index):
        return element
    if axis is None:
        return element[index]
    result = element[index].squeeze(axis)
    run.recorder.note_copy(result, element)
    return result


def set_item(run: "Interpreter", tensor: Tensor, key: Any, value: Any, node: Any) -> None:
    element, index, axis = _resolve(run, tensor, key, node, overwrites=True)
    if isinstance(value, Scalar):
        value = as_tensor(run, value, element.dtype)
    if axis is not None and isinstance(value, Tensor):
        value = value.to(element.dtype).expand(element[index].squeeze(axis).shape).unsqueeze(axis)
    element[index] = containers.plain(run, value)
