"""The `with` statement."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.members import own_method
from loopfuse._capture.interpreter.values import Generator
from loopfuse._capture.tracing.halves import has_autocast
from loopfuse._errors import Refusal, StepRaised
from loopfuse._plan.places import MISSING
from loopfuse._source.origins import is_library_class

NO_EFFECT = (contextlib.nullcontext, torch.profiler.record_function)
AUTOCASTS = (torch.autocast, torch.cuda.amp.autocast, torch.cpu.amp.autocast)
MAKES_MANAGER = contextlib.contextmanager(lambda: iter(())).__code__


@dataclass
class Harmless:
    """A library's manager that may really be entered."""

    kind: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class _Generated:
    generator: Generator


def of_generator(generator: Any) -> _Generated:
    """What `contextlib.contextmanager` makes."""
    if not isinstance(generator, Generator):
        raise Refusal("a context manager's function is no generator", "give it a `yield`")
    generator.is_manager = True
    return _Generated(generator)


@contextlib.contextmanager
def _harmless(interpreter: Interpreter, manager: Harmless) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if manager.kind is contextlib.suppress:
            stack.enter_context(_suppressing(interpreter, manager.args))
        elif manager.kind not in NO_EFFECT:
            stack.enter_context(manager.kind(*manager.args, **manager.kwargs))
            if manager.kind in AUTOCASTS:
                stack.enter_context(interpreter.recorder.setting(has_autocast=has_autocast()))
            if torch.is_grad_enabled() and not interpreter.recorder.tracks_grad:
                interpreter.recorder.derivatives.begin()
        yield MISSING


@contextlib.contextmanager
def _generated(manager: _Generated) -> Iterator[Any]:
    with contextlib.closing(manager.generator.items) as items:
        if (value := next(items, MISSING)) is MISSING:
            raise RuntimeError("generator didn't yield")
        yield value
        if next(items, MISSING) is not MISSING:
            raise RuntimeError("generator didn't stop")


@contextlib.contextmanager
def _by_methods(interpreter: Interpreter, manager: Any) -> Iterator[Any]:
    enter, leave = (own_method(interpreter, manager, name) for name in ("__enter__", "__exit__"))
    if enter is MISSING or leave is MISSING or is_library_class(type(manager)):
        raise Refusal(
            f"`with {type(manager).__name__}` may have side effects",
            "put the `with` around the loop",
        )
    yield interpreter.call(enter)
    interpreter.call(leave, None, None, None)


@contextlib.contextmanager
def without_errors(interpreter: Interpreter) -> Iterator[None]:
    """Around code whose exceptions a manager would see, if the step could go on after them."""
    try:
        yield
    except Exception as error:
        if not interpreter.is_foreseen(error):
            raise
        reason = f"the step raises {type(error).__name__} inside a `with`"
        raise StepRaised(reason, "test for that case with `if`") from None


@contextlib.contextmanager
def _suppressing(interpreter: Interpreter, kinds: tuple[Any, ...]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, kinds):
            raise
        interpreter.go_on_after(error)


@contextlib.contextmanager
def entered(interpreter: Interpreter, manager: Any) -> Iterator[Any]:
    """Gives the value for `as`, or MISSING if the step may not have it."""
    if type(manager) in AUTOCASTS:  # made before the loop, as one that decorates a function is
        interpreter.world.pin(manager)
        settings = manager.device, manager.fast_dtype, manager._enabled, manager._cache_enabled
        manager = Harmless(torch.autocast, settings, {})
    if isinstance(manager, Harmless):
        with _harmless(interpreter, manager) as value:
            yield value
        return
    is_generated = isinstance(manager, _Generated)
    followed = _generated(manager) if is_generated else _by_methods(interpreter, manager)
    with followed as value, without_errors(interpreter):
        yield value
