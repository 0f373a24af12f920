"""Functions of the standard library that hide a loop, written out so that it can be fused."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_ABSENT = object()


def _fold(function: Callable[[Any, Any], Any], items: Iterable[Any], value: Any) -> Any:
    for item in items:
        value = function(value, item)
    return value


def reduce(function: Callable[[Any, Any], Any], items: Any, initial: Any = _ABSENT, /) -> Any:
    if initial is not _ABSENT:
        return _fold(function, items, initial)
    first, *rest = list(items) or [_ABSENT]
    return functools.reduce(function, []) if first is _ABSENT else _fold(function, rest, first)


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    """Its caller may stop at any item, so the loop is only there to be reported."""
    items = iter(iterable) if initial is None else itertools.chain([initial], iterable)
    function = func or operator.add
    value = next(items, _ABSENT)
    if value is not _ABSENT:
        yield value
    for item in items:
        value = function(value, item)
        yield value


WRITTEN_OUT: dict[Any, Any] = {functools.reduce: reduce, itertools.accumulate: accumulate}
