"""Functions of the standard library that hide a loop, written out so that it can be fused."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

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


def _running_fold(function: Any, items: Iterator[Any], initial: Any) -> Iterator[Any]:
    value = next(items, _ABSENT) if initial is None else initial
    if value is not _ABSENT:
        yield value
    for item in items:
        value = function(value, item)
        yield value


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    return _running_fold(func or operator.add, iter(iterable), initial)


# The rest stand for a call only where its result goes straight into a loop, or is a collection.


def _nested(outer: Any, inner: Any, tails: list[tuple[Any, ...]]) -> Iterator[Any]:
    for first in outer:
        for second in inner:
            for tail in tails:
                yield first, second, *tail


def product(outer: Any, inner: Any, *others: Any) -> Iterator[Any]:
    outer, inner = [f if type(f) is range else tuple(f) for f in (outer, inner)]
    return _nested(outer, inner, list(itertools.product(*others)))


def mapped(function: Callable[[Any], Any], items: Any) -> Iterator[Any]:
    try:
        for item in items:
            yield function(item)
    except StopIteration:  # which ends a `map`, and is an error in a generator
        return


def numbered(items: Iterator[Any], number: int = 0) -> Iterator[Any]:
    for item in items:
        yield number, item
        number += 1


def sliced(items: Iterator[Any], positions: range) -> Iterator[Any]:
    """There is at least one position."""
    start, stop, step, position = positions.start, positions.stop, positions.step, 0
    for item in items:
        if position >= start and (position - start) % step == 0:
            yield item
        position += 1  # noqa: SIM113 (`enumerate` would hide the generator)
        if position == stop:
            return


def as_list(items: Iterator[Any]) -> list[Any]:
    collected = []
    for item in items:
        collected.append(item)
    return collected


def as_tuple(items: Iterator[Any]) -> tuple[Any, ...]:
    return (*as_list(items),)


def total(items: Iterator[Any], value: Any = 0) -> Any:
    for item in items:
        if not (isinstance(item, Tensor) or isinstance(value, Tensor)):
            # Python's own rounds floats in its own way.
            return sum(itertools.chain([item], items), value)
        value = value + item
    return value
