"""Joins the driver to a rewritten `for` or `while`."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA, Offer
from loopfuse._driver.account import Account
from loopfuse._driver.driver import Driver, State
from loopfuse._driver.history import history_of
from loopfuse._driver.policy import FEWEST_STEPS
from loopfuse._driver.state_probe import SHORTEST_TIME_LOOP, variables_of
from loopfuse._driver.unseen import untraced
from loopfuse._errors import Refusal
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream, resumed, stream_of
from loopfuse._run.effects import LoopFrame
from loopfuse._run.pending import Pending
from loopfuse._session import current

OFFER = object()  # given to a loop in the place of an item
# The item of an iterator at which `strict=True` raises. Up to here it may be a loop over layers.
RAISING_ITEM = MOST_LAYERS_WITH_DATA + 1


class _FrameDriver(Driver):
    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Called by the rewritten loop. `cells` closes over the frame's cells."""
        frame = sys._getframe(1)
        variables = variables_of(frame)
        site, private = self.site, set()
        if pending is not None:
            # The frame also holds a list that nothing else can, to count references against.
            lonely = sys.getrefcount(variables["_lf_lonely"])
            for name in site.lists.intersection(variables):
                if name not in site.only_appended:
                    pending.settle(variables[name])
                holders = sys.getrefcount(variables[name]) - (variables[name] in pending)
                if holders == lonely and type(variables[name]) is list:
                    private.add(id(variables[name]))
        own_cells = dict(zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True))
        first = frame.f_code.co_varnames[0] if frame.f_code.co_argcount else ""
        offer = Offer(
            site,
            variables,
            frame.f_globals,
            own_cells,
            self.stream,
            self.position,
            self.remaining(),
            first,
        )
        return self.consider(offer, LoopFrame(variables, pending, private))

    def consider(self, offer: Offer, frame: LoopFrame) -> dict[str, Any]:
        assigned: dict[str, Any] = untraced(super().consider, offer, frame)
        return assigned


class ForDriver(_FrameDriver):
    stream: Stream

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._items(sys._getframe(1))
        finally:
            self.stream.close()

    def _items(self, frame: FrameType) -> Iterator[Any]:
        stream = self.stream
        while stream.has(self.position):
            if self.state is State.OFFERING and self.remaining() >= self.policy.fewest_steps:
                yield OFFER
            elif self.next_offer - self.position <= 1:
                self.position += 1
                yield stream.item(self.position - 1)
                self.account.count(self.position)
            else:
                yield from self._eager_items(frame)
        self.finish()

    def _eager_items(self, frame: FrameType) -> Iterator[Any]:
        items = itertools.islice(self.stream.rest(self.position), self.next_offer - self.position)
        for item in items:
            self.position += 1
            yield item
            self.after_eager_step(frame)
            if self.state is State.GIVEN_UP and self.account.is_time_loop is not None:
                yield from self._counted(items)

    def _counted(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items of a loop that has been judged, which now only need counting."""
        position = self.position
        try:
            for item in items:
                position += 1
                yield item
        finally:  # a `break` closes this generator
            self.position = position
            self.account.count(position)


class WhileDriver(_FrameDriver):
    def __init__(self, site: Site) -> None:
        super().__init__(site, None)
        self._is_offering = True

    def wants(self) -> bool:
        if not self._is_offering:
            self.after_eager_step(sys._getframe(1))
        self._is_offering = self.state is State.OFFERING
        return self._is_offering

    def offering(self) -> bool:
        """Called as each pass through the body begins, so it also counts PyTorch's steps."""
        if not self._is_offering:
            self.position += 1
        return self._is_offering


def _is_tensors_or_ints(item: Any) -> bool:
    return all(type(leaf) in (Tensor, int) for leaf in (item if type(item) is tuple else [item]))


def _accounted_items(site: Site, items: Iterator[Any], refusal: Refusal) -> Iterator[Any]:
    account, position = Account(site, history_of(site), None), 0
    account.note_refusal(refusal)
    if current.observer is not None:
        current.observer.entered(site.place, account)
    for position, item in enumerate(items, start=1):
        if account.is_time_loop is False:
            yield item
            yield from items
            return
        account.only_warns |= position < RAISING_ITEM and not _is_tensors_or_ints(item)
        if position >= RAISING_ITEM or not current.options.strict:
            account.report(position)
        yield item
        account.examine(sys._getframe(1), position)
        account.count(position)
    account.only_warns = True
    account.close(position)


def unfused_items(site: Site, iterable: Any, refusal: Refusal) -> Any:
    """The items of a loop that cannot be fused. It is reported if it turns out to be over time."""
    if isinstance(iterable, nn.Module | DataLoader):
        return iterable
    return _accounted_items(site, iter(iterable), refusal)


def enter_for(site: Site, iterable: Any) -> Any:
    """What a rewritten `for` iterates over."""
    stream = stream_of(iterable)
    stream = resumed(iterable) if stream is None else stream
    if stream is None:
        refusal = Refusal(
            f"it runs over a {type(iterable).__name__}, which gives its items one at a time",
            "write a `for` statement over a range, a tensor or a list",
            only_warns=isinstance(iterable, Mapping | MappingView | Set | str),
        )
        return unfused_items(site, iterable, refusal)
    if len(stream) >= (FEWEST_STEPS if current.options.strict else SHORTEST_TIME_LOOP):
        return ForDriver(site, stream)
    return iterable.realise() if stream is iterable else iterable
