"""Fuses the loops in a custom autograd.Function, whose methods PyTorch calls by itself.

A subclass of the same name is applied in its place, and calls the twins of those methods.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from loopfuse._rewrite import unreachable
from loopfuse._session import Options, current
from loopfuse._source.origins import FUNCTION_APPLY

_METHODS = ("forward", "backward", "vjp")

_has_loop: dict[CodeType, bool] = {}  # by code, since a factory may make a class for each call
_subclasses: "weakref.WeakValueDictionary[tuple[int, Options], type]" = (
    weakref.WeakValueDictionary()
)


def _reaches_loop(method: Any) -> bool:
    function = getattr(method, "__func__", method)
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return False
    if (code := function.__code__) not in _has_loop:
        _has_loop[code] = unreachable.reaches_loop(function)
    return _has_loop[code]


def _compiled_method(call: Callable[..., Any], kind: type, name: str) -> Any:
    options = current.options  # backward runs outside any compiled call

    @functools.wraps(getattr(kind, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return call(options, getattr(kind, name), *args, **kwargs)

    return staticmethod(method)


def fusing_apply(call: Callable[..., Any], kind: Any) -> Any:
    """The subclass's `apply`, or None if there is no loop to fuse.

    `call` takes options, a function and its arguments.
    """
    names = [name for name in _METHODS if _reaches_loop(getattr(kind, name))]
    if not names or any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
        return None
    current.open_cases += 1  # the loop may be in its backward
    key = id(kind), current.options  # the subclass keeps `kind` alive
    if (subclass := _subclasses.get(key)) is None:
        members = {name: _compiled_method(call, kind, name) for name in names}
        members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        subclass = _subclasses[key] = type(kind)(kind.__name__, (kind,), members)
    return FUNCTION_APPLY.__get__(None, subclass)
