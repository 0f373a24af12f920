"""Goes between Python numbers and 0-d tensors."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.tracing.buffers import element_of_kind
from loopfuse._capture.tracing.world import USED_TOO_EARLY
from loopfuse._plan.scalars import Scalar, choose, is_array, is_late, value_of

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, abs)
_TESTS: dict[Any, Callable[..., Tensor]] = {
    operator.eq: torch.eq,
    operator.ne: torch.ne,
    operator.lt: torch.lt,
    operator.le: torch.le,
    operator.gt: torch.gt,
    operator.ge: torch.ge,
    operator.not_: torch.logical_not,
    bool: Tensor.bool,
    float: Tensor.double,
}
# These are given operands of their result's type. Python raises where its result is not theirs.
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    operator.mod: torch.remainder,
    operator.floordiv: torch.floor_divide,
    operator.index: Tensor.long,
    math.atan2: torch.atan2,
    math.fabs: torch.abs,
    math.pow: torch.pow,
}
_FUNCTIONS |= {
    getattr(math, name): getattr(torch, name)
    for name in ("sqrt", "exp", "log1p", "sin", "cos", "tan", "tanh", "atan", "erf")
}
_ROUNDINGS: dict[Any, Callable[..., Tensor]] = {
    int: torch.trunc,
    round: torch.round,
    math.floor: torch.floor,
    math.ceil: torch.ceil,
}
_EXTREMES: dict[Any, Callable[..., Tensor]] = {min: torch.lt, max: torch.gt}


def as_tensor(interpreter: Interpreter, number: Any, dtype: torch.dtype) -> Tensor:
    """A 0-d input that holds the number, so that another value needs no other kernel."""
    if not isinstance(number, Scalar):
        return torch.full((), number, dtype=dtype)
    if is_late(number):
        computed = _in_kernel(interpreter, number)
        is_widened = computed.is_floating_point() and type(number.value) is not float
        if is_widened and not dtype.is_floating_point:
            interpreter.world.assume_type(number)
        return computed.to(dtype)
    recorder = interpreter.recorder
    if is_array(number.value):
        interpreter.world.assume_type(number)
    with recorder.outside_the_step():
        sample = torch.tensor(number.value, dtype=dtype)
    stand_in = recorder.add_input(sample)
    recorder.numbers[recorder.index(stand_in)] = number
    return stand_in


def _in_kernel(interpreter: Interpreter, item: Any) -> Tensor:
    """A late number that goes back into a tensor. Its arithmetic is done again, on tensors."""
    dtype = DTYPES.get(type(value_of(item)))
    if dtype is None:
        raise USED_TOO_EARLY.copy()
    if not is_late(item):
        if isinstance(item, Scalar):
            interpreter.world.assume_type(item)
        return as_tensor(interpreter, item, dtype)
    if item.tensor is not None:
        return interpreter.recorder.sample(item.tensor).reshape(()).to(dtype)
    if item.function is element_of_kind:
        table, position, _ = item.operands
        return _table(interpreter, table)[_in_kernel(interpreter, position).reshape(1)].squeeze(0)
    operands = [_in_kernel(interpreter, operand) for operand in item.operands]
    rounds = item.function in _ROUNDINGS and operands[0].is_floating_point()
    if item.function in _ARITHMETIC or rounds:
        interpreter.world.assume_it_fits(item)
    if (result := on_tensors(item.function, operands, dtype)) is None:
        raise USED_TOO_EARLY.copy()
    return result


def _kinds_in(table: Any) -> frozenset[type]:
    return frozenset(map(type, table))


def _table(interpreter: Interpreter, table: Scalar) -> Tensor:
    """A list of numbers from outside, as an input."""
    world = interpreter.world
    world.assume(world.compute(len, table))
    kinds = world.assume(Scalar(_kinds_in(table.value), False, _kinds_in, (table,)))
    if not kinds <= DTYPES.keys():
        raise USED_TOO_EARLY.copy()
    return as_tensor(
        interpreter, table, functools.reduce(torch.promote_types, (DTYPES[kind] for kind in kinds))
    )


def on_tensors(function: Any, operands: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    """A function of Python numbers. None if PyTorch has none like it.

    `dtype` is its result's in the recorded step. Another step may make a float where that one made
    an integer, as `max(0, x)` does, so a float among the operands widens it.
    """
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in operands), dtype)
    alike = [operand.to(dtype) for operand in operands]
    if function in _ARITHMETIC or function in _FUNCTIONS:
        result: Tensor = _FUNCTIONS.get(function, function)(*alike)
        return result
    if function in _TESTS:
        return _TESTS[function](*operands)
    if function is math.log and len(operands) == 1:
        return alike[0].log()
    if function in _ROUNDINGS and len(operands) == 1:
        (number,) = operands
        return (_ROUNDINGS[function](number) if number.is_floating_point() else number).long()
    if function is choose:
        wide = torch.promote_types(dtype, torch.int64)  # ONNX Runtime cannot choose among flags
        return torch.where(operands[0].bool(), alike[1].to(wide), alike[2].to(wide)).to(dtype)
    if function in _EXTREMES:
        beats = _EXTREMES[function]
        return functools.reduce(lambda best, x: torch.where(beats(x, best), x, best), alike)
    return None


def numbers_to_tensors(interpreter: Interpreter, values: list[Any]) -> list[Any]:
    peers = [value for value in values if isinstance(value, Tensor)]
    if not peers:
        return values
    peer = next((tensor for tensor in peers if tensor.is_floating_point()), peers[0])

    def convert(number: Scalar) -> Any:
        if not isinstance(number.value, numbers.Real) and type(number.value).__name__ != "bool":
            return number
        if peer.is_floating_point():
            return as_tensor(interpreter, number, peer.dtype)
        interpreter.world.assume_type(number)
        dtype = torch.result_type(peer, number.value)
        if dtype.is_floating_point or dtype is torch.bool:
            return as_tensor(interpreter, number, dtype)
        # The number need not fit a narrow integer, but must not widen the result.
        if peer.dim() or dtype is torch.int64:
            return as_tensor(interpreter, number, torch.int64)
        world, limits = interpreter.world, torch.iinfo(dtype)
        fits = world.compute(operator.contains, range(limits.min, limits.max + 1), number)
        return as_tensor(interpreter, number, dtype) if world.assume(fits) else number

    return [convert(value) if isinstance(value, Scalar) else value for value in values]


def number_in(interpreter: Interpreter, tensor: Tensor) -> Scalar:
    """`tensor.item()`. If it turns out to change from step to step, the step is recorded again."""
    interpreter.recorder.require_values()
    if (number := interpreter.mirrors.of(tensor)) is not None:
        return number
    if interpreter.recorder.line in interpreter.world.hints.changing:
        return late_value(interpreter, tensor, Tensor.item)
    with interpreter.recorder.paused():
        value = tensor.item()
    scalar = Scalar(value, False, tensor=interpreter.recorder.index(tensor))
    interpreter.world.extracted.append((scalar, interpreter.recorder.line))
    return scalar


def late_value(
    interpreter: Interpreter, tensor: Tensor, convert: Callable[[Tensor], Any]
) -> Scalar:
    """`convert(tensor)`, which a launch takes from the kernel's results."""
    interpreter.recorder.require_values()
    snapshot = tensor.detach().clone()
    with interpreter.recorder.paused():
        value = convert(snapshot)
    interpreter.world.late.append(Scalar(value, True, tensor=interpreter.recorder.index(snapshot)))
    return interpreter.world.late[-1]
