"""The way into compiled code."""

import functools
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from loopfuse._driver.resolve import call_with_options
from loopfuse._errors import FallbackWarning
from loopfuse._session import Options, current
from loopfuse._source.origins import user_place

MANY_CALLS = 50  # more than any warm-up, and fewer than the steps of most sequences

_call_outside_dynamo = torch._disable_dynamo(call_with_options)


def is_disabled() -> bool:
    observer = current.observer
    wants_eager = observer is not None and observer.wants_eager
    return wants_eager or os.environ.get("LOOPFUSE_DISABLE", "") not in ("", "0")


def run_compiled(options: Options, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_disabled():
        return function(*args, **kwargs)
    # torch.compile must not trace the driver, but importing Dynamo to say so takes seconds.
    call = _call_outside_dynamo if "torch._dynamo" in sys.modules else call_with_options
    return call(options, function, *args, **kwargs)


@dataclass
class LoopSearch:
    """Tells the user, once, of a compiled model that is often called and never meets a loop."""

    name: str
    calls: int = 0
    is_over: bool = False

    def run(self, options: Options, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_users_call = not current.is_compiled and current.observer is None and not is_disabled()
        loops = current.time_loops
        result = run_compiled(options, function, *args, **kwargs)
        self.calls += is_users_call
        if current.time_loops > loops:
            self.is_over = True
        elif self.calls >= MANY_CALLS and not self.is_over:
            self.is_over = True
            message = (
                f"{self.name} has been called {MANY_CALLS} times, and has run no loop over time, "
                "so loopfuse.compile has nothing to fuse.\n"
                "If it is one step of a loop, compile the function or module that holds that loop."
            )
            warnings.warn_explicit(message, FallbackWarning, *user_place().line)
        return result


def compile_function(function: Any, options: Options, search: LoopSearch) -> Any:
    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if search.is_over or torch.compiler.is_compiling():
            return run_compiled(options, function, *args, **kwargs)
        return search.run(options, function, *args, **kwargs)

    return compiled
