"""The calls in a loop's header, such as `zip` and `reversed`, that can give a stream instead."""

import itertools
import sys
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.streams import Column, Stream, Zip, endless, stream_of, unbind
from loopfuse._plan.symbolic import span


def _split(tensor: Any, split_size: Any, dim: Any = 0) -> Column | None:
    column = unbind(tensor, dim)
    if column is None or type(split_size) is not int or not 0 < split_size <= column.size():
        return None
    if column.size() % split_size != 0:
        return None
    return unbind(tensor.unflatten(column.dim, (-1, split_size)), column.dim)


def _chunk(input: Any, chunks: Any, dim: Any = 0) -> Column | None:
    column = unbind(input, dim)
    if column is None or type(chunks) not in (int, torch.SymInt) or chunks < 1:
        return None
    return _split(input, int(column.size() // chunks), dim) if column.size() % chunks == 0 else None


def _zip(*iterables: Any, strict: bool = False) -> Zip | None:
    parts = [part for part in map(stream_of, iterables) if part is not None]
    if not parts or len(parts) < len(iterables):
        return None
    return None if strict and any(part.size() != parts[0].size() for part in parts) else Zip(parts)


def _enumerate(iterable: Any, start: Any = 0) -> Zip | None:
    return _zip(range(start, start + sys.maxsize), iterable) if type(start) is int else None


def _list(iterable: Any) -> Zip | None:
    """`list(enumerate(xs))` and `list(zip(xs, ys))`, which are written to be reversed."""
    if not isinstance(iterable, Zip) or not all(type(p) is Column for p in iterable.parts):
        return None
    columns = [
        Column(
            tuple(c.source) if type(c.source) is list else c.source,
            span(c.order.start, c.order.start + iterable.size() * c.order.step, c.order.step),
            c.dim,
        )
        for c in iterable.columns()
    ]
    return Zip([*columns], is_list=True)


def _reversed(sequence: Any) -> Stream | None:
    if isinstance(sequence, Zip) and sequence.is_list:
        return Zip([Column(c.source, c.order[::-1], c.dim) for c in sequence.columns()])
    column = stream_of(sequence)
    if isinstance(sequence, Tensor) or not isinstance(column, Column):
        return None  # PyTorch reverses a tensor into a copy
    return Column(column.source, column.order[::-1], column.dim)


def _islice(iterable: Any, *bounds: Any) -> Column | None:
    column = stream_of(iterable)
    are_plain = all(bound is None or (type(bound) is int and bound > 0) for bound in bounds[1:])
    if type(column) is not Column or not are_plain:
        return None
    if not 1 <= len(bounds) <= 3 or not (
        bounds[0] is None or (type(bounds[0]) is int and bounds[0] >= 0)
    ):
        return None
    return Column(column.source, column.order[slice(*bounds)], column.dim, is_part=True)


def _pairwise(iterable: Any) -> Zip | None:
    if type(iterable) is list:  # a step may replace the element that the iterator keeps
        return None
    earlier, later = _islice(iterable, None), _islice(iterable, 1, None)
    return None if earlier is None or later is None else Zip([earlier, later])


def _count(start: Any = 0, step: Any = 1) -> Column | None:
    if type(start) is not int or type(step) is not int or step == 0:
        return None
    return endless(start, step)


_BY_IDENTITY: dict[int, Callable[..., Stream | None]] = {
    id(zip): _zip,
    id(enumerate): _enumerate,
    id(list): _list,
    id(reversed): _reversed,
    id(itertools.islice): _islice,
    id(itertools.pairwise): _pairwise,
    id(itertools.count): _count,
    id(torch.unbind): unbind,
    id(torch.split): _split,
    id(torch.chunk): _chunk,
}
_TENSOR_METHODS: dict[str, Callable[..., Stream | None]] = {
    "unbind": unbind,
    "split": _split,
    "chunk": _chunk,
}


def lazy_version(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream | None:
    """The stream that stands for `callee(*args, **kwargs)`, if there is one."""
    make, receiver = _BY_IDENTITY.get(id(callee)), []
    if isinstance(callee, BuiltinMethodType | MethodType) and isinstance(callee.__self__, Tensor):
        make, receiver = _TENSOR_METHODS.get(callee.__name__), [callee.__self__]
    try:
        stream = make(*receiver, *args, **kwargs) if make else None
    except TypeError:  # the real call will complain, or knows arguments that these do not
        return None

    def realise() -> Any:
        return callee(*(a.realise() if isinstance(a, Stream) else a for a in args), **kwargs)

    if stream is not None:
        stream.realise = realise
    return stream
