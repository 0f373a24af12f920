"""NumPy on numbers and arrays, and the random generators of Python and NumPy.

Their results are scalars, so a launch makes the same calls for every step.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import elements_of, slice_parts
from loopfuse._capture.interpreter.values import Bound, is_number
from loopfuse._capture.tracing.world import USED_TOO_EARLY
from loopfuse._errors import Refusal
from loopfuse._plan.effects import Report
from loopfuse._plan.generators import saved_states
from loopfuse._plan.places import is_constant
from loopfuse._plan.scalars import Scalar, gathered, is_array, is_late, value_of, varies

# Beside the ufuncs. Those that arrays have as methods count too.
PURE = {
    "all", "allclose", "any", "append", "arange", "argmax", "argmin", "argsort", "around", "array",
    "array_equal", "asarray", "astype", "average", "bincount", "broadcast_to", "cholesky", "clip",
    "concatenate", "convolve", "copy", "count_nonzero", "cross", "cumprod", "cumsum", "det", "diag",
    "diagonal", "diff", "digitize", "dot", "einsum", "expand_dims", "eye", "flatten", "flip",
    "full", "full_like", "hstack", "identity", "inner", "interp", "inv", "isclose", "isin",
    "isscalar", "item", "kron", "linspace", "logspace", "matrix_power", "max", "mean", "median",
    "min", "nan_to_num", "ndim", "norm", "ones", "ones_like", "outer", "pad", "percentile", "pinv",
    "polyval", "prod", "quantile", "ravel", "repeat", "reshape", "roll", "round", "searchsorted",
    "sinc", "size", "solve", "sort", "squeeze", "stack", "std", "sum", "swapaxes", "take", "tile",
    "trace", "transpose", "tri", "tril", "triu", "var", "vstack", "where", "zeros", "zeros_like",
}  # fmt: skip
_CLASSES = {"generic", "dtype", "finfo", "iinfo"}  # of immutable values
_EDITS_ARRAY = Refusal("the step edits a NumPy array in place", "leave out `out`")
_NO_DRAWS = {"seed", "shuffle", "setstate", "set_state", "getstate", "get_state", "spawn"}


def is_pure_function(function: Any) -> bool:
    is_numpys = str(getattr(function, "__module__", "")).partition(".")[0] == "numpy"
    if is_numpys and isinstance(function, type):
        return any(base.__name__ in _CLASSES for base in function.__mro__)
    is_listed = is_numpys and callable(function) and getattr(function, "__name__", "") in PURE
    return is_listed or type(function).__name__ == "ufunc"


def operand_of(interpreter: Interpreter, value: Any) -> Any:
    """As a constant or a scalar."""
    world = interpreter.world
    if isinstance(value, Scalar) or is_constant(value):
        return value
    if is_array(value) and world.is_outside(value):
        world.read_arrays.add(world.outside[id(value)])
        return Scalar(value, False, read=world.outside[id(value)].index)
    if type(value) in (list, tuple):
        parts = [operand_of(interpreter, part) for part in elements_of(interpreter, value)]
        return gathered(type(value), parts)
    if isinstance(value, slice):
        parts = [operand_of(interpreter, part) for part in slice_parts(interpreter, value)]
        return Scalar(slice(*map(value_of, parts)), any(map(varies, parts)), slice, tuple(parts))
    if isinstance(value, Tensor):
        raise Refusal("the step hands a tensor to NumPy", "use the PyTorch function")
    raise Refusal(
        f"a {type(value).__name__} is passed to code that cannot be followed",
        "convert it to a tensor or a number before the loop",
    )


def with_keywords(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """One that takes the named arguments last, by position."""

    def call(*values: Any) -> Any:
        count = len(values) - len(names)
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return call if names else function


def _locked(value: Any) -> Any:
    if is_array(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _try_out(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Refuses a call that would write to an array, as through `out`."""
    try:
        return function(*(_locked(value_of(operand)) for operand in operands))
    except ValueError as error:
        if "read-only" not in str(error) and "writable" not in str(error):
            raise
        raise _EDITS_ARRAY.copy() from None


def compute(
    interpreter: Interpreter, function: Any, args: Any, kwargs: dict[str, Any] | None = None
) -> Any:
    kwargs = kwargs or {}
    operands = [operand_of(interpreter, value) for value in (*args, *kwargs.values())]
    function = with_keywords(function, list(kwargs))
    if "out" in kwargs:  # which may be a tuple of arrays
        raise _EDITS_ARRAY.copy()
    _try_out(function, operands)
    return interpreter.world.compute(function, *operands)


def attribute(interpreter: Interpreter, array: Any, name: str) -> Any:
    if name in ("shape", "size", "ndim", "dtype"):
        read = interpreter.world.outside.get(id(array))
        interpreter.world.assume_type(
            array if read is None else Scalar(array, False, read=read.index)
        )
        return getattr(value_of(array), name)
    if name in ("T", "real", "imag"):
        return compute(interpreter, operator.attrgetter(name), (array,))
    if not hasattr(value_of(array), name):
        raise AttributeError(name)
    if name not in PURE:
        raise Refusal(f"`{name}` of an array cannot be followed", "use it before the loop")
    return Bound(name, array)


def set_item(interpreter: Interpreter, array: Any, key: Any, value: Any) -> None:
    """`trace[t] = h.numpy()`. Like a `print`, it feeds nothing back, and runs after the kernel."""
    world, recorder = interpreter.world, interpreter.recorder
    is_in_derivative = world.is_in_backward or torch._C._are_functorch_transforms_active()
    if not world.is_outside(array) or is_in_derivative:
        raise Refusal("the step edits a NumPy array in place", "make the array before the loop")
    if isinstance(value, Tensor):
        value = interpreter.call(Tensor.numpy, value.clone())
    read = world.outside[id(array)]
    world.written_arrays.append(read)
    target = Scalar(array, False, read=read.index)
    operands = [target, operand_of(interpreter, key), operand_of(interpreter, value)]
    mask, name = interpreter.buffers.mask, recorder.function_name
    world.reports.append(Report(operator.setitem, operands, {}, mask, recorder.line, name))


def _call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def call_method(
    interpreter: Interpreter, array: Any, name: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    return compute(interpreter, functools.partial(_call_method, name), (array, *args), kwargs)


def draw(
    interpreter: Interpreter, generator: Any, name: str, args: Any, kwargs: dict[str, Any]
) -> Scalar:
    world, mask = interpreter.world, interpreter.buffers.mask
    if name in _NO_DRAWS or name.startswith("_"):
        raise Refusal(f"the step calls `{name}` of a generator", "move that call out of the loop")
    world.pin(generator)
    operands = [operand_of(interpreter, value) for value in (*args, *kwargs.values())]
    if is_late(mask) or any(map(is_late, operands)):
        raise USED_TOO_EARLY.copy()
    function = with_keywords(getattr(generator, name), list(kwargs))
    draws = world.draws
    draws.generators[id(generator)] = generator
    scalar = Scalar(None, True, function, tuple(operands), draws=draws)
    with saved_states(draws.generators.values()):  # the step's earlier draws come first
        for earlier, earlier_mask in draws.calls:
            if earlier.function is not None and (earlier_mask is None or value_of(earlier_mask)):
                earlier.function(*map(value_of, earlier.operands))
        scalar.value = _try_out(function, operands)
    if not is_number(scalar.value) and not is_array(scalar.value):
        raise Refusal(f"`{name}` draws something other than numbers", "draw a position instead")
    draws.calls.append((scalar, mask))
    return scalar
