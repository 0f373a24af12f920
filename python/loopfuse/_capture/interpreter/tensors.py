"""Runs PyTorch's own functions under the recorder."""

import functools
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import (
    containers,
    data_edits,
    indexing,
    literals,
    numpy_calls,
    slicing,
)
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import plain
from loopfuse._capture.interpreter.scalar_tensors import (
    as_tensor,
    late_value,
    number_in,
    numbers_to_tensors,
)
from loopfuse._capture.interpreter.values import Bound
from loopfuse._capture.tracing.function_filter import advice_on_unrecorded
from loopfuse._capture.tracing.recalls import ListPart
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan.recording import SPLITS_TIES, tensors_in
from loopfuse._plan.scalars import Scalar, is_array, is_integer, value_of, varies
from loopfuse._source.origins import is_library_code

# These see or change something that the ATen calls do not show.
UNRECORDED = {
    "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad",
    "detach_", "tolist", "numpy", "data_ptr", "storage", "untyped_storage",
    "storage_offset", "stride", "is_contiguous", "is_set_to", "set_", "resize_", "resize_as_",
    "apply_", "map_", "map2_", "share_memory_", "is_shared", "is_inference", "as_subclass",
    "pin_memory", "record_stream", "rename_", "refine_names", "from_numpy", "frombuffer",
    "from_file", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter",
    "dim_order",
}  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
_PLAIN_SPECIAL_METHODS = {"__init__", "__call__", "__getitem__", "__neg__"} | {
    f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")
}
_METADATA = {
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_sparse", "is_meta",
    "is_nested", "is_quantized", "T", "mT", "H", "mH", "real", "imag",
}  # fmt: skip
# Functions that accept a 0-d tensor wherever they accept a number after their first argument.
_TAKE_NUMBERS = {
    "add", "sub", "mul", "div", "true_divide", "multiply", "divide", "subtract", "clamp", "clip",
    "clamp_min", "clamp_max", "lerp", "masked_fill", "fill", "lt", "le", "gt", "ge", "eq", "ne",
    "where", "heaviside",
}  # fmt: skip
# Whether these give a view or a copy depends on strides.
_COPY_IF_STRIDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_JOINS = ("stack", "cat", "concat", "concatenate")
# Functions whose integers are sizes, which may change with the step.
_SIZED = {
    "arange", "eye", "empty", "zeros", "ones", "full", "rand", "randn", "new_empty", "new_zeros",
    "new_ones", "new_full", "view", "reshape", "expand",
}  # fmt: skip
# These too, but a number in them may as well be meant to stay the same.
_TAKE_KNOWN_SIZES = {"repeat", "tile", "broadcast_to", "unflatten", "layer_norm"}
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


def call_native(
    interpreter: Interpreter,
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
        values = numbers_to_tensors(interpreter, values)
    values = plain(interpreter, values)
    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if function not in _IGNORE_SHAPES:  # `y.expand_as(xs)` leaves no call that shows `xs`
        interpreter.world.measured.update(
            id(value) for value in values if isinstance(value, Tensor)
        )
    return interpreter.world.axes.real(result) if isinstance(result, torch.Size) else result


def fill(
    interpreter: Interpreter, function: Any, args: tuple[Any, ...], kwargs: Any, position: int
) -> Any:
    """`torch.full(shape, t)` and its kin, for a number that is an input."""
    in_list = isinstance(args[position], list)
    number = numpy_calls.operand_of(interpreter, args[position][0] if in_list else args[position])
    sample = [number.value] if in_list else number.value
    before = interpreter.world.axes.recorded(args[:position], may_be_new=True)
    after = args[position + 1 :]
    with interpreter.recorder.paused():  # only its shape and kind are used
        shaped = call_native(
            interpreter,
            lambda *rest, **named: function(*rest[:position], sample, *rest[position:], **named),
            (*before, *after),
            kwargs,
        )
    interpreter.world.assume_type(number)
    is_exact = shaped.is_floating_point() or type(value_of(number)) is not float
    dtype = shaped.dtype if is_exact else torch.float64
    value = as_tensor(interpreter, number, dtype).to(shaped.device, shaped.dtype)
    result = value.expand(shaped.shape).clone().requires_grad_(shaped.requires_grad)
    if is_array(number.value) and shaped.data_ptr() == number.value.ctypes.data:
        interpreter.recorder.lent.add(interpreter.recorder.index(result))
    return result


def _converted(interpreter: Interpreter, convert: Any, tensor: Tensor) -> Any:
    """`numpy` or `tolist`."""
    if convert is Tensor.numpy:
        interpreter.recorder.derivatives.begin_reading_flags()
        if tensor.requires_grad:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad")
        interpreter.recorder.lent.add(interpreter.recorder.index(tensor))
    return late_value(interpreter, tensor, convert)


def call_torch(
    interpreter: Interpreter,
    function: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    node: Any,
) -> Any:
    """Call a function of PyTorch, or a method of the tensor `args[0]`."""
    if name in ("numpy", "tolist") and len(args) == 1 and not kwargs:
        return _converted(interpreter, function, args[0])
    if name == "from_numpy" and is_array(value_of(args[0])):
        return fill(interpreter, torch.as_tensor, args, kwargs, 0)
    if name in UNRECORDED or (name.startswith("__") and name not in _PLAIN_SPECIAL_METHODS):
        raise Refusal(
            f"`{name}` reads or changes a tensor in a way that cannot be recorded",
            advice_on_unrecorded(name),
        )
    if kwargs.get("requires_grad"):
        interpreter.recorder.derivatives.begin()
    is_edit = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_edit and args and data_edits.is_of_parameter(interpreter, args[0]):
        edited = call_torch(interpreter, function, name, (args[0].clone(), *args[1:]), kwargs, node)
        return data_edits.edit(interpreter, args[0], edited, [*args[1:], *kwargs.values()])
    if (
        name in _JOINS
        and kwargs.keys() <= {"dim", "axis"}
        and args
        and _grows(interpreter, args[0])
    ):
        dim = (*args, *kwargs.values(), 0)[1]
        queue = containers.long_queue(interpreter, args[0])
        elements = args[0] if queue is None else containers.part_of(interpreter, queue)
        return slicing.join(interpreter, elements, dim, name == "stack", node)
    if name in ("index_select", "gather") and len(args) == 3 and not kwargs:
        args = indexing.through_history(interpreter, *args)
    if name == "allclose":
        return number_in(interpreter, call_native(interpreter, torch.isclose, args, kwargs).all())
    if name == "equal":
        left, right = call_native(interpreter, lambda input, other: (input, other), args, kwargs)
        return left.shape == right.shape and number_in(interpreter, (left == right).all())
    if name == "item":
        return number_in(interpreter, args[0])
    if name in _FILLED and len(args) > _FILLED[name]:
        number = args[_FILLED[name]]
        is_in_list = type(number) is list and len(number) == 1 and varies(number[0])
        if isinstance(number, Scalar) or is_array(number) or is_in_list:
            return fill(interpreter, function, args, kwargs, _FILLED[name])
        if literals.is_computed(interpreter, number):
            return literals.make(interpreter, function, args, kwargs, _FILLED[name])
    if name in ("select", "narrow") and len(args) > 2 and any(map(varies, args[2:])) and not kwargs:
        dim = interpreter.world.fix(args[1]) % args[0].dim()
        end = [interpreter.world.compute(operator.add, args[2], size) for size in args[3:]]
        return indexing.get_item(
            interpreter,
            args[0],
            (slice(None),) * dim + (slice(args[2], *end) if end else args[2],),
            node,
        )
    takes_numbers = name.removesuffix("_") in _TAKE_NUMBERS and kwargs.keys() <= {
        "other",
        "min",
        "max",
    }
    if takes_numbers and name.startswith(("clamp", "clip")):
        # The tensor overloads take no mix of numbers and tensors, and split gradients differently.
        if any(map(varies, (*args, *kwargs.values()))):
            return _clamp_by_step(interpreter, function, name, args, kwargs)
        takes_numbers = False
    if name == "gumbel_softmax" and len(args) > 1:
        kwargs = dict(zip(("tau", "hard", "eps", "dim"), args[1:], strict=False)) | kwargs
        args = args[:1]
    if name == "gumbel_softmax" and args and "tau" in kwargs:  # which it only divides by
        kwargs = kwargs | {"tau": numbers_to_tensors(interpreter, [args[0], kwargs["tau"]])[1]}
    if name == "arange" and len(args) > 1 and any(map(varies, args)):
        return _moving_range(interpreter, *args, **kwargs)
    if name in _SIZED | _TAKE_KNOWN_SIZES:
        recorded = functools.partial(interpreter.world.axes.recorded, may_be_new=name in _SIZED)
        args, kwargs = recorded(args), {key: recorded(value) for key, value in kwargs.items()}
    result = call_native(interpreter, function, args, kwargs, takes_numbers)
    if name in ("size", "numel", "nelement"):
        return interpreter.world.axes.real(result)
    if name in _COPY_IF_STRIDED or "memory_format" in kwargs:
        involved = tensors_in([*args, result])
        interpreter.recorder.layout_dependent.update(map(interpreter.recorder.index, involved))
    return result


def _count_of_range(*bounds: int) -> int:
    return len(range(*bounds))


def _moving_range(
    interpreter: Interpreter, start: Any, stop: Any, step: Any = 1, **options: Any
) -> Tensor:
    """`torch.arange`, whose length is no bound of its own."""
    world = interpreter.world
    if not all(is_integer(value_of(bound)) for bound in (start, stop, step)) or "out" in options:
        raise StepsDiffer(
            "a bound of `arange` changes with the step, and is no integer",
            "add the start to a fixed `arange`",
        )
    count = world.compute(_count_of_range, start, stop, step)
    if varies(start) == varies(stop) and not varies(step):
        size = world.assume(count)
    else:
        size = world.axes.of_length(count).witness
    first, stride = (as_tensor(interpreter, number, torch.int64) for number in (start, step))
    like = call_native(interpreter, torch.arange, (1,), options)
    result = (first + stride * torch.arange(size)).to(like)
    return result.requires_grad_() if like.requires_grad else result


def _grows(interpreter: Interpreter, elements: Any) -> bool:
    is_list = isinstance(elements, list | tuple)  # PyTorch joins no deque
    grows = is_list and interpreter.buffers.growing(elements) is not None
    return grows or isinstance(elements, ListPart)


def _clamp_by_step(
    interpreter: Interpreter,
    function: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`clamp` with a number that changes from step to step, and so has to be a tensor."""
    x = args[0]
    bounds = [_bound(interpreter, x, arg) for arg in args[1:]]
    named = {key: _bound(interpreter, x, arg) for key, arg in kwargs.items()}
    if SPLITS_TIES and name.endswith("_"):
        raise Refusal(f"a bound of `{name}` changes from step to step", f"use `{name[:-1]}`")
    result = call_native(interpreter, function, (x, *bounds), named)
    # A value on a bound gets half of the gradient if the bound is a tensor, but none if a number.
    for bound in tensors_in([*bounds, *named.values()]) if SPLITS_TIES else []:
        result = torch.where(result == bound, result.detach(), result)
    return result


def _bound(interpreter: Interpreter, tensor: Tensor, bound: Any) -> Any:
    if not isinstance(bound, Scalar | int | float):
        return bound
    return as_tensor(interpreter, bound, tensor.dtype).to(tensor.device)


def tensor_attribute(interpreter: Interpreter, tensor: Tensor, name: str) -> Any:
    if name == "data":
        # With gradients off there is nothing to cut, and the core follows edits through an alias.
        data = tensor.detach() if interpreter.recorder.tracks_grad else tensor.view_as(tensor)
        interpreter.data_of[interpreter.recorder.index(data)] = tensor
        return data
    if name == "requires_grad":
        interpreter.recorder.derivatives.begin_reading_flags()
        return tensor.requires_grad
    if name in _METADATA:
        if name == "shape":
            interpreter.world.measured.add(id(tensor))
        return getattr(tensor, name)
    read = interpreter.world.outside.get(id(tensor))
    is_own = read is not None and name in vars(read.real)
    if callable(getattr(Tensor, name, None)) and not is_own:
        method = interpreter.world.read(Tensor, name)
        if isinstance(method, FunctionType) and not is_library_code(method):
            return Bound(method, tensor)  # the user has added it to the class
        interpreter.world.pin(method)
        return Bound(name, tensor)
    if read is not None and not hasattr(Tensor, name):
        interpreter.world.tests.append(
            (read, lambda real: hasattr(real, name), hasattr(read.real, name))
        )
        if not hasattr(read.real, name):
            raise AttributeError(name)
    elif not hasattr(tensor, name) and not interpreter.recorder.is_input(tensor):
        raise AttributeError(name)
    raise Refusal(
        f"the step reads `{name}` of a tensor",
        "read it before the loop, or use the tensor without it",
    )
