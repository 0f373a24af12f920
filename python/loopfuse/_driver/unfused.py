"""Loops whose items come one at a time. They are reported if they turn out to be over time."""

import ast
import sys
from collections.abc import Iterator, Mapping, MappingView, Set
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA
from loopfuse._driver.account import Account
from loopfuse._driver.history import history_of
from loopfuse._errors import Refusal
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream
from loopfuse._session import current

# The item of an iterator at which `strict=True` raises. Up to here it may be a loop over layers.
RAISING_ITEM = MOST_LAYERS_WITH_DATA + 1
_EXITS = (ast.Break, ast.Return)


def one_at_a_time(iterable: Any) -> Refusal:
    return Refusal(
        f"the `{type(iterable).__name__}` that it runs over gives its items one at a time",
        "write a `for` statement over a range, a tensor or a list",
        only_warns=isinstance(iterable, Mapping | MappingView | Set | str),
    )


def _is_tensors_or_ints(item: Any) -> bool:
    return all(type(leaf) in (Tensor, int) for leaf in (item if type(item) is tuple else [item]))


def ran_under_strict(site: Site, stream: Stream) -> bool:
    """Whether the first release may have run this loop over an iterator without raising."""
    assert not callable(site.loop)
    may_stop_early = any(isinstance(node, _EXITS) for node in ast.walk(site.loop))
    if may_stop_early or len(stream) < RAISING_ITEM:
        return True
    firsts = [c.source[c.order.start] for c in stream.columns() if c.source is not None]
    return not all(map(_is_tensors_or_ints, firsts))


class ItemAccount(Account):
    def __init__(self, site: Site) -> None:
        super().__init__(site, history_of(site), None)
        self._position = 0

    def before_step(self, item: Any, refusal: Refusal) -> None:
        self._position += 1
        if self.refusal is None:
            self.note_refusal(refusal)
        self.only_warns |= self._position < RAISING_ITEM and not _is_tensors_or_ints(item)
        if self._position >= RAISING_ITEM or not current.options.strict:
            self.report(self._position)

    def after_step(self, frame: FrameType) -> None:
        self.examine(frame, self._position)
        self.count(self._position)
        if self._is_reported:
            self.spare_calls(frame)

    def needs_only_counting(self) -> bool:
        return self._is_reported and not self.holds_time_loop()

    def counted(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            for item in items:
                yield item
                self._position += 1
        finally:  # a `break` closes this generator
            self.count(self._position)

    def finish(self) -> None:
        self.only_warns = True
        self.close(self._position)


def _accounted_items(site: Site, items: Iterator[Any], refusal: Refusal) -> Iterator[Any]:
    account = ItemAccount(site)
    if current.observer is not None:
        current.observer.entered(site.place, account)
    # Not `yield from`, which would close the user's generator at a `break`.
    for item in items:
        if account.is_time_loop is False:
            yield item
            continue
        account.before_step(item, refusal)
        yield item
        account.after_step(sys._getframe(1))
        if account.needs_only_counting():
            yield from account.counted(items)
    account.finish()


def unfused_items(site: Site, iterable: Any, refusal: Refusal) -> Any:
    if isinstance(iterable, nn.Module | DataLoader | _BaseDataLoaderIter):
        return iterable
    return _accounted_items(site, iter(iterable), refusal)
