"""Runs torch.func's transforms for real, and interprets the functions that they are given."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.library import exposed
from loopfuse._errors import Refusal

_MODULES = (
    "torch._functorch.apis",
    "torch._functorch.eager_transforms",
    "torch._functorch.vmap",
    "torch.autograd.functional",
)
_TAKE_FUNCTIONS = {
    "grad", "grad_and_value", "vjp", "jvp", "jacrev", "jacfwd", "hessian", "vmap", "jacobian",
    "vhp", "hvp",
}  # fmt: skip


def is_transform(function: FunctionType) -> bool:
    """A transform, or a function that one has returned."""
    return function.__globals__.get("__name__") in _MODULES


def _interpreted(interpreter: Interpreter, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return exposed(interpreter, interpreter.call(function, *args, **kwargs))

    return call


def _rebuilt(interpreter: Interpreter, function: FunctionType) -> FunctionType:
    """A function that was transformed before the loop, with `func` in its closure interpreted."""
    world, names = interpreter.world, function.__code__.co_freevars
    if "func" not in names:
        raise Refusal(
            "the step calls a function that `vjp` or `linearize` has returned before the loop",
            "call `vjp` inside the step",
        )
    world.pin(function)
    closure, cells = world.read(function, "__closure__"), []
    for position, name in enumerate(names):
        value = world.read(world.read(closure, position), "cell_contents")
        prepare = _interpreted if name == "func" else exposed
        cells.append(CellType(prepare(interpreter, value)))
    return FunctionType(function.__code__, function.__globals__, closure=tuple(cells))


def call(
    interpreter: Interpreter, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    interpreter.recorder.derivatives.begin()
    if args and function.__code__.co_name in _TAKE_FUNCTIONS:
        interpreter.world.pin(function)
        args = (_interpreted(interpreter, args[0]), *args[1:])
    elif interpreter.world.is_outside(function):
        function = _rebuilt(interpreter, function)
    values, keywords = exposed(interpreter, (args, kwargs))
    return function(*values, **keywords)
