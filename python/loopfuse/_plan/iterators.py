"""Streams for iterators that were made before the loop, and may be used after it.

PyTorch's steps take their items from the real iterator, and a launch takes as many as it has run.
So it is always in the state that eager would leave it in, and the stream only looks ahead.
"""

import collections
import gc
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from loopfuse._plan.streams import Column, Stream, Zip, endless
from loopfuse._quiet import quietly

_FORWARD: tuple[type, ...] = (type(iter(range(1))), type(iter([])), type(iter(())))
_BACKWARD = (type(reversed([0])), reversed)


def _sliced(stream: Stream, part: slice) -> Stream:
    if isinstance(stream, Zip):
        return Zip([_sliced(inner, part) for inner in stream.parts])
    (column,) = stream.columns()
    return Column(column.source, column.order[part], is_part=True)


class _Reader:
    """Tells what an iterator has still to give, without advancing it. None stands for unknown."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self.remembered: list[Any] = []  # sources of which an iterator keeps an element

    def read(self, iterator: Any) -> Stream | None:
        reader = _READERS.get(type(iterator))
        if reader is None or id(iterator) in self._seen:  # as in `zip(items, items)`
            return None
        self._seen.add(id(iterator))
        return reader(self, iterator)

    def of_sequence(self, iterator: Any) -> Stream | None:
        left = operator.length_hint(iterator)
        if left == 0:
            return Column(None, range(0))
        (sequence,) = iterator.__reduce__()[1]
        if type(sequence) is range:
            return Column(None, sequence[-left:])
        if type(sequence) not in (list, tuple):
            return None
        if type(iterator) in _BACKWARD:
            return Column(sequence, range(left - 1, -1, -1))
        return Column(sequence, range(len(sequence))[-left:], is_part=True)

    def of_zip(self, iterator: Any) -> Stream | None:
        inner = iterator.__reduce__()[1]
        parts = [part for part in map(self.read, inner) if part is not None]
        return Zip(parts) if parts and len(parts) == len(inner) else None

    def of_enumerate(self, iterator: Any) -> Stream | None:
        inner, number = iterator.__reduce__()[1]
        items = self.read(inner)
        return None if items is None else Zip([endless(number, 1), items])

    def of_count(self, iterator: Any) -> Stream | None:
        """Its text is the only account of its state that every Python gives."""
        match = re.fullmatch(r"count\((-?\d+)(?:, (-?[1-9]\d*))?\)", repr(iterator))
        return None if match is None else endless(int(match[1]), int(match[2] or 1))

    def of_islice(self, iterator: Any) -> Stream | None:
        if sys.version_info >= (3, 14):  # which has dropped the pickling of itertools
            return None
        with quietly():
            _, (inner, *bounds), taken = iterator.__reduce__()
        if len(bounds) < 3 or (items := self.read(inner)) is None:
            return None
        following, stop, step = bounds
        return _sliced(items, slice(following - taken, stop and max(stop - taken, 0), step))

    def of_pairwise(self, iterator: Any) -> Stream | None:
        held = [part for part in gc.get_referents(iterator) if part is not itertools.pairwise]
        if sys.version_info >= (3, 13):
            held.pop()  # the tuple that it gives its pairs in
        items = self.read(held[0]) if held else None
        if not isinstance(items, Column):
            return None
        self.remembered.append(items.source)
        if len(held) > 1:
            order = items.order
            earlier = order.start - order.step
            if not _is_element(held[1], items.source, earlier):
                return None
            items = Column(items.source, range(earlier, order.stop, order.step), is_part=True)
        return Zip([items, _sliced(items, slice(1, None))])


def _is_element(value: Any, source: Any, index: int) -> bool:
    if source is None:
        return type(value) is int and value == index
    return 0 <= index < len(source) and source[index] is value


_READERS: dict[type, Callable[[_Reader, Any], Stream | None]] = {
    **dict.fromkeys((*_FORWARD, *_BACKWARD), _Reader.of_sequence),
    zip: _Reader.of_zip,
    enumerate: _Reader.of_enumerate,
    itertools.count: _Reader.of_count,
    itertools.islice: _Reader.of_islice,
    itertools.pairwise: _Reader.of_pairwise,
}


class Resumed(Stream):
    def __init__(self, iterator: Iterator[Any], ahead: Stream) -> None:
        self._iterator, self._ahead = iterator, ahead
        self._position, self._left = 0, len(ahead)  # as of the last look ahead
        self._taken: list[Any] = []  # an item that `has` could only find by taking it
        self._is_over = False
        self.realise = lambda: iterator

    def __len__(self) -> int:
        return min(self._position + self._left, sys.maxsize)

    def has(self, position: int) -> bool:
        """It looks again each time, since the step may have taken items itself."""
        if self._taken or self._is_over:
            return bool(self._taken)
        reader = _Reader()
        ahead = reader.read(self._iterator)
        self._position, self._left = position, 0 if ahead is None else len(ahead)
        if ahead is not None and self._left > 0:
            self._ahead, self.remembered = ahead, reader.remembered
            return True
        # Even the attempt that fails has effects: `zip` takes an item from its longer parts.
        self._taken = list(itertools.islice(self._iterator, 1))
        self.is_lost = bool(self._taken)
        return self.is_lost

    def item(self, position: int) -> Any:
        return self._taken.pop() if self._taken else next(self._iterator)

    def rest(self, position: int) -> Iterator[Any]:
        if self._taken:
            yield self._taken.pop()
        yield from self._iterator
        self._is_over = True

    def columns(self) -> list[Column]:
        """Their orders count from the start of the loop."""
        columns = self._ahead.columns()
        starts = [column.order.start - self._position * column.order.step for column in columns]
        return [
            Column(column.source, range(start, column.order.stop, column.order.step))
            for column, start in zip(columns, starts, strict=True)
        ]

    def structure(self) -> Any:
        return self._ahead.structure()

    def assemble(self, values: Iterator[Any]) -> Any:
        return self._ahead.assemble(values)

    def skip(self, steps: int) -> None:
        collections.deque(itertools.islice(self._iterator, steps), maxlen=0)


def resumed(iterator: Any) -> Resumed | None:
    ahead = _Reader().read(iterator)
    return None if ahead is None else Resumed(iterator, ahead)
