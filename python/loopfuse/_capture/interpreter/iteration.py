"""Goes through containers by guarded reads, and makes plain values of them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import distributions
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.members import own_method, special_method
from loopfuse._capture.interpreter.values import DictView
from loopfuse._errors import HoldsLongerLoop, Refusal
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.scalars import Scalar, is_array
from loopfuse._plan.symbolic import is_free

LONGEST_CONTAINER = 512  # each element is one more line of the guard, on every call


def keys_of(interpreter: Interpreter, holder: Any) -> list[Any]:
    if interpreter.buffers.growing(holder) is not None:
        raise Refusal(
            "each step goes through the whole of a list that grows",
            "keep a running total, or use only the last few elements",
        )
    if len(holder) > LONGEST_CONTAINER:
        raise Refusal(
            "each step goes through a long list", "stack the list into a tensor before the loop"
        )
    return interpreter.world.keys(holder)


def items_of(interpreter: Interpreter, mapping: Any) -> list[tuple[Any, Any]]:
    is_dict = isinstance(mapping, dict) and own_method(interpreter, mapping, "__iter__") is MISSING
    if not is_dict and (keys := own_method(interpreter, mapping, "keys")) is not MISSING:
        get = special_method(interpreter, mapping, "__getitem__")
        names = list(iterate(interpreter, interpreter.call(keys)))
        return [(key_of(interpreter, name), interpreter.call(get, name)) for name in names]
    if not isinstance(mapping, dict):
        pairs = (iterate(interpreter, pair) for pair in iterate(interpreter, mapping))
        return [(key_of(interpreter, key), value) for key, value in pairs]
    return [(key, interpreter.world.read(mapping, key)) for key in keys_of(interpreter, mapping)]


def _view_items(interpreter: Interpreter, view: DictView) -> Iterator[Any]:
    for key in keys_of(interpreter, view.mapping):
        if view.kind == "keys":
            yield interpreter.world.shown(key)
        else:
            value = interpreter.world.read(view.mapping, key)
            yield value if view.kind == "values" else (interpreter.world.shown(key), value)


def elements_of(interpreter: Interpreter, sequence: Any) -> Iterator[Any]:
    position = 0
    while position < len(keys_of(interpreter, sequence)):
        yield interpreter.world.read(sequence, position)
        position += 1


def _until(
    interpreter: Interpreter, end: type[Exception], item: Callable[[int], Any]
) -> Iterator[Any]:
    for position in itertools.count():
        try:
            value = item(position)
        except end as error:
            interpreter.go_on_after(error)
            return
        yield value


def advance(interpreter: Interpreter, iterator: Any, *default: Any) -> Any:
    """`next`."""
    if (method := own_method(interpreter, iterator, "__next__")) is not MISSING:
        if not default:
            return interpreter.call(method)
        iterator = _until(interpreter, StopIteration, lambda _: interpreter.call(method))
    if (value := next(iterate(interpreter, iterator), *(default or [MISSING]))) is MISSING:
        raise interpreter.foresee(StopIteration())
    return value


def require_fixed(*bounds: Any) -> None:
    """Of a loop inside the step, in an export."""
    if any(map(is_free, bounds)):
        raise HoldsLongerLoop(
            "the step holds another loop of free length", "write that one with whole tensors"
        )


def iterate(interpreter: Interpreter, iterable: Any) -> Iterator[Any]:
    if isinstance(iterable, Tensor):
        interpreter.world.measured.add(id(iterable))
        require_fixed(*iterable.shape[:1])
        return iter(iterable)
    if is_constant(iterable):
        return iter(iterable)
    if isinstance(iterable, Scalar) and (is_array(iterable.value) or type(iterable.value) is list):
        world = interpreter.world
        length = world.assume(world.compute(len, iterable))
        if length <= LONGEST_CONTAINER:
            return (world.compute(operator.getitem, iterable, i) for i in range(length))
    if isinstance(iterable, DictView):
        return _view_items(interpreter, iterable)
    if own_method(interpreter, iterable, "__next__") is not MISSING:
        iterator = interpreter.call(special_method(interpreter, iterable, "__iter__"))
        if iterator is not iterable:
            return iterate(interpreter, iterator)
        return _until(interpreter, StopIteration, lambda _: advance(interpreter, iterator))
    if isinstance(iterable, Iterator):
        if interpreter.world.is_outside(iterable):
            raise Refusal(
                "the step advances an iterator from outside", "loop over it, or index a tensor"
            )
        return iterable
    method = special_method(interpreter, iterable, "__iter__")
    if (
        method is MISSING
        and (get := own_method(interpreter, iterable, "__getitem__")) is not MISSING
    ):
        return _until(interpreter, IndexError, functools.partial(interpreter.call, get))
    if method is MISSING:
        raise Refusal(
            f"iterating over a {type(iterable).__name__} cannot be followed",
            "make a list of it before the loop",
        )
    return iterate(interpreter, interpreter.call(method))


def group_starred(values: list[Any], is_starred: list[bool]) -> None:
    """Gather into one list the values that the starred one of several targets takes."""
    if any(is_starred) and len(values) >= len(is_starred) - 1:
        start = is_starred.index(True)
        end = start + len(values) - len(is_starred) + 1
        values[start:end] = [values[start:end]]


def plain(interpreter: Interpreter, value: Any) -> Any:
    """The value in a form that is safe to hand to code that is not interpreted."""
    if isinstance(value, Tensor) or is_constant(value):
        return value
    if isinstance(value, Scalar):
        return interpreter.world.fix(value)
    if isinstance(value, slice):
        return slice(*(plain(interpreter, part) for part in slice_parts(interpreter, value)))
    if isinstance(value, dict):
        return {key: plain(interpreter, item) for key, item in items_of(interpreter, value)}
    if isinstance(value, list | tuple):
        parts = [plain(interpreter, part) for part in elements_of(interpreter, value)]
        return parts if isinstance(value, list) else tuple(parts)
    if type(value) is set:
        for member in interpreter.world.test(value, tuple):
            printable(interpreter, member)
        return value
    if isinstance(value, torch.Generator) and interpreter.world.is_outside(value):
        interpreter.world.pin(value)
        return value
    if distributions.is_theirs(type(value)) and distributions.is_closed(interpreter.world, value):
        return value
    raise Refusal(
        f"a {type(value).__name__} is passed to code that cannot be followed",
        "convert it to a tensor or a number before the loop",
    )


def slice_parts(interpreter: Interpreter, value: slice) -> list[Any]:
    return [interpreter.world.read(value, name) for name in ("start", "stop", "step")]


def key_of(interpreter: Interpreter, value: Any) -> Any:
    """As a dict or a set holds it."""
    if isinstance(value, tuple) and not is_constant(value):
        return tuple(key_of(interpreter, part) for part in elements_of(interpreter, value))
    if is_constant(value := interpreter.world.fix_key(value)):
        return value
    if (key := interpreter.world.as_key(value)) is MISSING:
        raise Refusal(
            f"the step uses a {type(value).__name__} as a key", "use a name or a number as the key"
        )
    return key


def printable(interpreter: Interpreter, value: Any) -> Any:
    """A constant to make text of. Text made from the index names one layer of several."""
    if isinstance(value, tuple) and not is_constant(value):
        return tuple(printable(interpreter, part) for part in elements_of(interpreter, value))
    if not is_constant(value := interpreter.world.fix_key(value)):
        raise Refusal(
            f"the step makes text of a {type(value).__name__}",
            "collect the values in a list, and format them after the loop",
        )
    return value
