"""The way into compiled code."""

import functools
import os
import sys
import warnings
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from loopfuse._driver.exported import run_exported
from loopfuse._driver.idle import IdleCalls, work_so_far
from loopfuse._driver.implicit_calls import look_again
from loopfuse._driver.resolve import call_with_options, detour
from loopfuse._driver.unseen import traced
from loopfuse._errors import FallbackWarning
from loopfuse._plan.symbolic import is_exporting
from loopfuse._session import Options, current
from loopfuse._source.origins import has_hooks, user_place

MANY_CALLS = 50  # more than any warm-up, and fewer than the steps of most sequences

_call_outside_dynamo = torch._disable_dynamo(call_with_options)


def is_disabled() -> bool:
    observer = current.observer
    wants_eager = observer is not None and observer.wants_eager
    return wants_eager or os.environ.get("LOOPFUSE_DISABLE", "") not in ("", "0")


def _warn_of_strict_export() -> None:
    warnings.warn(
        "torch.export with `strict=True` traces the original code, and so unrolls its loops.\n"
        "To keep them loops, of any length, pass `strict=False`.",
        FallbackWarning,
        stacklevel=1,
    )


# Dynamo then calls it, and does not trace it. PyTorch's decorator for that would import Dynamo.
vars(_warn_of_strict_export)["_dynamo_marked_constant"] = True


def is_strict_export() -> bool:
    """Dynamo can follow none of our code, and may not step around it. Warns if so."""
    is_strict = torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
    if is_strict:
        _warn_of_strict_export()
    return is_strict


def run_compiled(options: Options, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_strict_export():
        return function(*args, **kwargs)
    if is_disabled():
        current.open_cases += 1
        return function(*args, **kwargs)
    # torch.compile must not trace the driver, but importing Dynamo to say so takes seconds.
    call = _call_outside_dynamo if "torch._dynamo" in sys.modules else call_with_options
    if is_exporting() and not current.is_compiled:
        return run_exported(functools.partial(call, options, function, *args, **kwargs))
    return call(options, function, *args, **kwargs)


@dataclass
class LoopSearch:
    """Tells the user, once, of a compiled model that is often called and never meets a loop."""

    name: str
    calls: int = 0
    is_over: bool = False

    def note_call(self, has_loop: bool) -> None:
        self.calls += not current.is_compiled and current.observer is None and not is_disabled()
        self.is_over = has_loop or self.calls >= MANY_CALLS
        if self.is_over and not has_loop:
            message = (
                f"{self.name} has been called {MANY_CALLS} times, and has run no loop over time, "
                "so loopfuse.compile has nothing to fuse.\n"
                "If it is one step of a loop, compile the function or module that holds that loop."
            )
            warnings.warn_explicit(message, FallbackWarning, *user_place().line)


def _run_original(search: LoopSearch, function: Any, args: Any, kwargs: Any) -> Any:
    previous, current.idle_model = current.idle_model, search
    try:
        return function(*args, **kwargs)
    finally:
        current.idle_model = previous


def compile_function(function: Any, options: Options, search: LoopSearch) -> Any:
    is_warm, idle = False, IdleCalls()

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_warm
        if torch.compiler.is_compiling():
            return run_compiled(options, function, *args, **kwargs)
        observer = current.observer
        may_skip = observer is None and not options.strict and not current.is_compiled
        if may_skip and current.idle_model is search:  # a method that its idle caller has called
            return function(*args, **kwargs)
        loops = current.time_loops
        is_first = not is_warm if observer is None else not observer.is_timing
        if may_skip and idle.skips(args, kwargs):
            result = _run_original(search, function, args, kwargs)
        elif is_first and not current.is_compiled and not is_disabled():
            is_warm |= observer is None
            look_again()
            with traced():
                result = run_compiled(options, function, *args, **kwargs)
        else:
            before = work_so_far()
            result = run_compiled(options, function, *args, **kwargs)
            if may_skip:
                idle.note(args, kwargs, before, result)
        if not search.is_over:
            search.note_call(has_loop=current.time_loops > loops)
        return result

    return compiled


class CallWithHooks:
    """The `_call_impl` of a compiled module, whose own hooks run outside its `forward`.

    Without hooks it gives PyTorch's method, which torch.compile must find there.
    """

    def __init__(self, options: Options, search: LoopSearch) -> None:
        call = functools.partial(detour, nn.Module._call_impl)
        self._compiled = compile_function(call, options, search)

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None:
            return nn.Module._call_impl
        if has_hooks(module) and is_strict_export():  # Dynamo cannot bind a method
            return functools.partial(nn.Module._call_impl, module)
        # Inside compiled code, `resolve` follows the hooks by itself.
        is_needed = has_hooks(module) and not current.is_compiled
        return MethodType(self._compiled if is_needed else nn.Module._call_impl, module)
