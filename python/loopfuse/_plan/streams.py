"""What a `for` loop runs over, in a form that gives any step without producing the earlier ones."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._plan.scalars import is_array
from loopfuse._plan.symbolic import PLAIN_TENSORS, Span, is_free, span


class Stream:
    realise: Callable[[], Any]  # builds the object that the user's expression would have given
    is_lost = False  # whether it has items left, but can no longer tell which
    remembered: Sequence[Any] = ()  # sources of which an element is read a step before its use

    def __len__(self) -> int:
        raise NotImplementedError

    def size(self) -> Any:
        """As `len`, but free if an export leaves it so."""
        return len(self)

    def is_shorter(self, steps: int) -> bool:
        return not is_free(size := self.size()) and size < steps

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

    def is_endless(self) -> bool:
        return not is_free(size := self.size()) and size > sys.maxsize // 2

    # The rest is for streams that stand for an object of the user's, which must keep up.
    def longest_launch(self) -> int:
        return sys.maxsize

    def skip(self, steps: int) -> None:
        """A launch has taken that many items."""

    def close(self) -> None:
        """The loop has ended, or has been left."""


class Streamed:
    """An object of ours that the user's code may loop over."""

    def stream(self) -> Stream | None:
        raise NotImplementedError


@dataclass
class Column(Stream):
    """The entries of `source` along `dim` at `order`; without a source, those numbers."""

    source: Tensor | Sequence[Any] | None
    order: range | Span
    dim: int = 0
    is_part: bool = False  # of a list, whose later elements are not among them
    _is_held: bool = False
    _unbound: Sequence[Tensor] = ()

    def __len__(self) -> int:
        if isinstance(self.source, list) and self.order.step == 1 and not self.is_part:
            return len(self.source)  # it may grow while the loop runs
        return len(self.order)

    def size(self) -> Any:
        return self.order.size if isinstance(self.order, Span) else len(self)

    def has(self, position: int) -> bool:
        if isinstance(self.source, list) and self.order.step < 0:
            return position < len(self) and self.order[position] < len(self.source)  # it may shrink
        return position < len(self)

    def hold(self) -> None:
        """Iterating over a tensor does not follow a change of its `.data`."""
        if isinstance(self.source, Tensor) and not self._is_held:
            self.source, self._is_held = self.source.view_as(self.source), True

    def item(self, position: int) -> Any:
        index = self.order.start + position * self.order.step
        if isinstance(self.source, Tensor):
            self.hold()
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

    def size(self) -> Any:
        sizes = [part.size() for part in self.parts]
        if not any(map(is_free, sizes)):
            return len(self)
        finite = (part.size() for part in self.parts if not part.is_endless())
        return functools.reduce(torch.sym_min, finite)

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

    def longest_launch(self) -> int:
        return min(part.longest_launch() for part in self.parts)

    def skip(self, steps: int) -> None:
        for part in self.parts:
            part.skip(steps)

    def close(self) -> None:
        for part in self.parts:
            part.close()


class Progress(Zip):
    """A bar of tqdm's, around its one part. As there, an item counts once its step is over."""

    MOST_LAUNCHES = 50  # so that the bar moves
    SHORTEST_LAUNCH = 64  # steps

    def __init__(self, bar: Any, inner: Stream) -> None:
        super().__init__([inner], operator.itemgetter(0))
        self._bar, self._uncounted = bar, 0

    def structure(self) -> Any:
        return self.parts[0].structure()

    def _count(self, steps: int) -> None:
        self._bar.update(self._uncounted + steps)
        self._uncounted = 0

    def has(self, position: int) -> bool:
        self._count(0)
        return super().has(position)

    def item(self, position: int) -> Any:
        self._count(0)
        self._uncounted = 1
        return super().item(position)

    def rest(self, position: int) -> Iterator[Any]:
        for item in super().rest(position):
            self._uncounted = 1
            yield item
            self._count(0)

    def longest_launch(self) -> int:
        return max(len(self) // self.MOST_LAUNCHES, self.SHORTEST_LAUNCH)

    def skip(self, steps: int) -> None:
        self._count(steps)

    def close(self) -> None:
        self._bar.close()


def endless(start: int, step: int) -> Column:
    return Column(None, range(start, start + step * sys.maxsize, step))


def unbind(input: Any, dim: Any = 0) -> Column | None:
    if type(input) not in (*PLAIN_TENSORS, nn.Parameter) or type(dim) is not int:
        return None
    if not -input.dim() <= dim < input.dim() or input.layout != torch.strided or input.is_nested:
        return None
    return Column(input, span(input.size(dim)), dim % input.dim())


def stream_of(iterable: Any) -> Stream | None:
    if isinstance(iterable, Stream):
        return iterable
    if type(iterable) in (range, Span):
        return Column(None, iterable)
    if type(iterable) in (list, tuple) or (is_array(iterable) and iterable.ndim == 1):
        return Column(iterable, range(len(iterable)))
    if isinstance(iterable, Streamed):
        return iterable.stream()
    if _is_progress_bar(iterable) and (inner := stream_of(iterable.iterable)) is not None:
        return Progress(iterable, inner)
    return unbind(iterable)


def _is_progress_bar(iterable: Any) -> bool:
    method = getattr(type(iterable), "__iter__", None)
    return str(getattr(method, "__module__", "")).startswith("tqdm.")
