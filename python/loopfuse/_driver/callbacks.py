"""The library functions that only call a function that they are given, so its twin will do.

Any other may keep the function, compare it or pickle it, and so gets the original.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from loopfuse._driver.unseen import items_for_map
from loopfuse._session import current, observed_by

Function = Callable[..., Any]
Call = Callable[..., Any]  # takes a function and its arguments, and calls it resolved

_DIFFERENTIATE = ("hessian", "hvp", "jacobian", "jvp", "vhp", "vjp")
# The position of that argument, or its name.
_CALLED: dict[Any, int | str] = {
    map: 0,
    filter: 0,
    sorted: "key",
    itertools.starmap: 0,
    pytree.tree_map: 0,
    nn.Module.apply: 1,
    torch.func.jvp: 0,
    torch.func.vjp: 0,
    **{getattr(torch.autograd.functional, name): 0 for name in _DIFFERENTIATE},
}


def _passing_twin(call: Call, caller: Function, /, *args: Any, **kwargs: Any) -> Any:
    where = _CALLED[caller]
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    function = given.get(where)
    if callable(function) and not isinstance(function, BuiltinFunctionType):
        given[where] = functools.partial(call, function)
        if caller in (map, itertools.starmap) and len(args) > 1:
            given[1] = items_for_map(function, args[1])
    positional = [given.pop(position) for position in range(len(args))]
    return caller(*positional, **given)


def _for_other_thread(call: Call, function: Function) -> Function:
    options, observer = current.options, current.observer

    def run(*args: Any, **kwargs: Any) -> Any:
        previous = current.options, current.is_compiled
        current.options, current.is_compiled = options, True
        try:
            with observed_by(observer):
                return call(function, *args, **kwargs)
        finally:
            current.options, current.is_compiled = previous

    return run


def _in_pool(call: Call, method: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(pool) is ThreadPoolExecutor:
        args = _for_other_thread(call, args[0]), *args[1:]
    return method(pool, *args, **kwargs)


def _start_thread(call: Call, start: Function, thread: threading.Thread) -> None:
    if "run" in vars(thread) or thread.ident is not None:
        return start(thread)
    run = _for_other_thread(call, thread.run)

    def run_once() -> None:
        del vars(thread)["run"]
        run()

    vars(thread)["run"] = run_once
    return start(thread)


_VERSIONS: dict[Any, Function] = dict.fromkeys(_CALLED, _passing_twin) | {
    ThreadPoolExecutor.submit: _in_pool,
    Executor.map: _in_pool,
    threading.Thread.start: _start_thread,
}


def versions(call: Call) -> dict[int, Function]:
    """What to call in the place of each, by its identity."""
    return {id(old): functools.partial(new, call, old) for old, new in _VERSIONS.items()}
