"""What a `for` loop runs over, in a form that gives any step without producing the earlier ones."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._plan.scalars import is_array


class Stream:
    realise: Callable[[], Any]  # builds the object that the user's expression would have given

    def __len__(self) -> int:
        raise NotImplementedError

    def has(self, position: int) -> bool:
        raise NotImplementedError

    def item(self, position: int) -> Any:
        raise NotImplementedError

    def rest(self, position: int) -> Iterator[Any]:
        raise NotImplementedError

    def columns(self) -> list["Column"]:
        raise NotImplementedError

    def structure(self) -> Any:
        """A value that is equal for streams whose items are put together alike."""
        raise NotImplementedError

    def assemble(self, values: Iterator[Any]) -> Any:
        """An item, from one value per column."""
        raise NotImplementedError


@dataclass
class Column(Stream):
    """The entries of `source` along `dim` at `order`; without a source, those numbers."""

    source: Tensor | Sequence[Any] | None
    order: range
    dim: int = 0
    _is_held: bool = False
    _unbound: Sequence[Tensor] = ()

    def __len__(self) -> int:
        if isinstance(self.source, list) and self.order.step == 1:
            return len(self.source)  # it may grow while the loop runs
        return len(self.order)

    def has(self, position: int) -> bool:
        if isinstance(self.source, list) and self.order.step < 0:
            return position < len(self) and self.order[position] < len(self.source)  # it may shrink
        return position < len(self)

    def item(self, position: int) -> Any:
        index = self.order.start + position * self.order.step
        if isinstance(self.source, Tensor):
            if not self._is_held:  # iterating over a tensor does not follow a change of its `.data`
                self.source, self._is_held = self.source.view_as(self.source), True
            return self.source.select(self.dim, index)
        return index if self.source is None else self.source[index]

    def rest(self, position: int) -> Iterator[Any]:
        if isinstance(self.source, Tensor):
            # One unbind has a cheaper backward than a select per step.
            self._unbound = self._unbound or self.source.unbind(self.dim)
            return map(self._unbound.__getitem__, self.order[position:])
        return iter(self.order[position:]) if self.source is None else self._follow(position)

    def _follow(self, position: int) -> Iterator[Any]:
        while self.has(position):
            yield self.item(position)
            position += 1

    def columns(self) -> list["Column"]:
        return [self]

    def structure(self) -> Any:
        return self.dim

    def assemble(self, values: Iterator[Any]) -> Any:
        return next(values)


@dataclass
class Zip(Stream):
    parts: list[Stream]
    pack: Callable[[Any], Any] = tuple
    is_list: bool = False

    def __len__(self) -> int:
        return min(map(len, self.parts))

    def has(self, position: int) -> bool:
        return all(part.has(position) for part in self.parts)

    def item(self, position: int) -> Any:
        return self.pack([part.item(position) for part in self.parts])

    def rest(self, position: int) -> Iterator[Any]:
        items = zip(*(part.rest(position) for part in self.parts), strict=False)
        return items if self.pack is tuple else map(self.pack, items)

    def columns(self) -> list[Column]:
        return [column for part in self.parts for column in part.columns()]

    def structure(self) -> Any:
        return self.pack, [part.structure() for part in self.parts]

    def assemble(self, values: Iterator[Any]) -> Any:
        return self.pack([part.assemble(values) for part in self.parts])


def _unbind(input: Any, dim: Any = 0) -> Column | None:
    if type(input) not in (Tensor, nn.Parameter) or type(dim) is not int:
        return None
    if not -input.dim() <= dim < input.dim() or input.layout != torch.strided or input.is_nested:
        return None
    return Column(input, range(input.size(dim)), dim % input.dim())


def stream_of(iterable: Any) -> Stream | None:
    if isinstance(iterable, Stream):
        return iterable
    if type(iterable) is range:
        return Column(None, iterable)
    if type(iterable) in (list, tuple) or (is_array(iterable) and iterable.ndim == 1):
        return Column(iterable, range(len(iterable)))
    return _unbind(iterable)


def _split(tensor: Any, split_size: Any, dim: Any = 0) -> Column | None:
    column = _unbind(tensor, dim)
    if column is None or type(split_size) is not int or not 0 < split_size <= len(column):
        return None
    if len(column) % split_size != 0:
        return None
    return _unbind(tensor.unflatten(column.dim, (-1, split_size)), column.dim)


def _chunk(input: Any, chunks: Any, dim: Any = 0) -> Column | None:
    column = _unbind(input, dim)
    if column is None or type(chunks) is not int or chunks < 1 or len(column) % chunks != 0:
        return None
    return _split(input, len(column) // chunks, dim)


def _zip(*iterables: Any, strict: bool = False) -> Zip | None:
    parts = [part for part in map(stream_of, iterables) if part is not None]
    if not parts or len(parts) < len(iterables) or (strict and len(set(map(len, parts))) > 1):
        return None
    return Zip(parts)


def _enumerate(iterable: Any, start: Any = 0) -> Zip | None:
    return _zip(range(start, start + sys.maxsize), iterable) if type(start) is int else None


def _list(iterable: Any) -> Zip | None:
    """`list(enumerate(xs))` and `list(zip(xs, ys))`, which are written to be reversed."""
    if not isinstance(iterable, Zip) or not all(type(p) is Column for p in iterable.parts):
        return None
    columns = [
        Column(
            tuple(c.source) if type(c.source) is list else c.source, c.order[: len(iterable)], c.dim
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


_BY_IDENTITY: dict[int, Callable[..., Stream | None]] = {
    id(zip): _zip,
    id(enumerate): _enumerate,
    id(list): _list,
    id(reversed): _reversed,
    id(torch.unbind): _unbind,
    id(torch.split): _split,
    id(torch.chunk): _chunk,
}
_TENSOR_METHODS: dict[str, Callable[..., Stream | None]] = {
    "unbind": _unbind,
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
