"""Text that a step makes of its numbers, and the calls that only show it, such as `print`.

Those calls feed nothing back, so a launch makes them after its kernel, in order.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import numpy_calls
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import elements_of, items_of
from loopfuse._capture.interpreter.scalar_tensors import late_value, number_in
from loopfuse._errors import Refusal
from loopfuse._plan.effects import Report
from loopfuse._plan.places import is_constant
from loopfuse._plan.scalars import Scalar, gathered

_LEVELS = {"debug", "info", "warning", "error", "critical", "log"}
# The methods that only report, by the package and name of a class that has them.
_REPORTING_METHODS = {
    ("logging", "Logger"): _LEVELS,
    ("logging", "LoggerAdapter"): _LEVELS,
    ("tqdm", "tqdm"): {"update", "write", "set_description", "set_postfix", "set_postfix_str"},
    ("torch", "SummaryWriter"): {"add_scalar", "add_scalars"},
}


def _operand(interpreter: Interpreter, value: Any) -> Any:
    """As a constant or a scalar."""
    if isinstance(value, Tensor):
        interpreter.recorder.derivatives.begin_reading_flags()
        if value.requires_grad:  # its text would name the kernel's autograd node
            raise Refusal("the step shows a tensor that has a gradient", "show its `.detach()`")
        return late_value(interpreter, value, Tensor.detach)
    if type(value) in (list, tuple):
        parts = [_operand(interpreter, item) for item in elements_of(interpreter, value)]
        return gathered(interpreter.world.axes.type_of(value), parts)
    if type(value) is dict:
        named = {key: _operand(interpreter, item) for key, item in items_of(interpreter, value)}
        return gathered(dict, list(named.values()), list(named))
    if isinstance(value, Scalar) or is_constant(value):
        return value
    raise Refusal(
        f"the step makes text of a {type(value).__name__}",
        "collect the values in a list, and format them after the loop",
    )


def compute(
    interpreter: Interpreter, function: Any, args: Any, kwargs: dict[str, Any] | None = None
) -> Any:
    """For a pure function that makes text."""
    kwargs = kwargs or {}
    operands = [_operand(interpreter, value) for value in (*args, *kwargs.values())]
    return interpreter.world.compute(numpy_calls.with_keywords(function, list(kwargs)), *operands)


def formatted(interpreter: Interpreter, value: Any, specification: Any) -> Any:
    if isinstance(value, Tensor) and value.dim() == 0:  # which PyTorch formats as its number
        value = number_in(interpreter, value)
    return compute(interpreter, format, (value, specification))


def is_reporting_method(receiver: Any, name: str) -> bool:
    for kind in type(receiver).__mro__:
        if name in vars(kind):
            owner = str(kind.__module__).partition(".")[0], kind.__name__
            return name in _REPORTING_METHODS.get(owner, ())
    return False


def is_reporting_function(function: Any) -> bool:
    return function is print or any(function is getattr(logging, name) for name in _LEVELS)


def report(
    interpreter: Interpreter, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> None:
    world = interpreter.world
    if world.is_in_backward or torch._C._are_functorch_transforms_active():
        raise Refusal("the step reports from inside a derivative", "report outside it")
    if (file := kwargs.get("file")) is not None:
        if not world.is_outside(file):
            raise Refusal("the step prints to a file that it has made", "open it before the loop")
        world.pin(file)
        function = functools.partial(function, file=file)
    named = {name: _operand(interpreter, x) for name, x in kwargs.items() if name != "file"}
    operands = [_operand(interpreter, value) for value in args]
    line, mask = interpreter.recorder.line, interpreter.buffers.mask
    world.reports.append(
        Report(function, operands, named, mask, line, interpreter.recorder.function_name)
    )
