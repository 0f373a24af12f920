"""Joins the driver to a rewritten `for` or `while`."""

import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from loopfuse._capture.record import Offer
from loopfuse._driver.consumers import (
    OFFER,
    Consumer,
    consumer_of,
    is_rewritten_generator,
    offer_in,
)
from loopfuse._driver.driver import Driver, State
from loopfuse._driver.exported import ExportDriver, may_become_scan
from loopfuse._driver.history import KnownPlan, history_of
from loopfuse._driver.policy import FEWEST_STEPS, NEVER
from loopfuse._driver.state_probe import SHORTEST_TIME_LOOP
from loopfuse._driver.unfused import one_at_a_time, ran_under_strict, unfused_items
from loopfuse._driver.unseen import untraced
from loopfuse._errors import Refusal
from loopfuse._plan.effects import Store
from loopfuse._plan.iterators import Resumed, resumed
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream, stream_of
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.symbolic import is_exporting
from loopfuse._rewrite.yields import with_consumer
from loopfuse._run.effects import LoopFrame
from loopfuse._run.pending import Pending
from loopfuse._session import current
from loopfuse._source.origins import CONSUME

_WHILE_METHODS = ("wants", "offering", "offer", "finish")
_REPLACES_PAIR = Refusal(
    "the step assigns to the list that `pairwise` runs over",
    "loop over a range, and index the list",
)


class _FrameDriver(Driver):
    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Called by the rewritten loop."""
        frame, site, private = sys._getframe(1), self.site, set()
        offer = offer_in(frame, cells, site, self.stream, self.position, self.remaining())
        variables = offer.variables
        if pending is not None:
            # The frame also holds a list that nothing else can, to count references against.
            lonely = sys.getrefcount(variables["_lf_lonely"])
            for name in site.lists.intersection(variables):
                if name not in site.only_appended:
                    pending.settle(variables[name])
                holders = sys.getrefcount(variables[name]) - (variables[name] in pending)
                if holders == lonely and type(variables[name]) is list:
                    private.add(id(variables[name]))
        if (joined := with_consumer(site)) is not None:
            offer.site, variables[CONSUME] = joined, consumer_of(frame)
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

    def _take(self, known: KnownPlan, stretch: Stretch | None, frame: LoopFrame) -> int:
        if self.stream.remembered and stretch is not None and known.refusal is None:
            stores = [effect for effect in known.plan.effects if isinstance(effect, Store)]
            written = {id(stretch.base(store.base)) for store in stores}
            if not written.isdisjoint(map(id, self.stream.remembered)):
                raise _REPLACES_PAIR.copy()
        return super()._take(known, stretch, frame)

    def _items(self, frame: FrameType) -> Iterator[Any]:
        stream = self.stream
        while stream.has(self.position):
            if stream.is_lost:
                self.account.note_refusal(self.account.refusal or one_at_a_time(stream.realise()))
                self.next_offer = NEVER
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

    def finish(self) -> None:
        if self.position < SHORTEST_TIME_LOOP and self.account.fused == 0:
            self._history.brief_steps = self.position + 1
        super().finish()


class _BriefWhile:
    """Stands for the driver of a `while` whose last run ended at once, until this one goes on."""

    def __init__(self, site: Site, steps: int) -> None:
        self._site, self._steps, self._position = site, steps, 0

    def wants(self) -> bool:
        if self._position < self._steps:
            return False
        history_of(self._site).brief_steps = 0
        driver = WhileDriver(self._site)
        driver.position = self._position
        # Its methods look at their caller's frame, so the loop must call them directly.
        vars(self).update({name: getattr(driver, name) for name in _WHILE_METHODS})
        return driver.wants()

    def offering(self) -> bool:
        self._position += 1
        return False

    def finish(self) -> None:
        pass


def enter_while(site: Site) -> WhileDriver | _BriefWhile:
    steps = history_of(site).brief_steps
    is_brief = steps > 0 and current.observer is None and not current.options.strict
    return _BriefWhile(site, steps) if is_brief else WhileDriver(site)


def enter_for(site: Site, iterable: Any) -> Any:
    """What a rewritten `for` iterates over."""
    stream = stream_of(iterable)
    if stream is None and is_rewritten_generator(iterable):
        return Consumer(site, iterable)
    stream = resumed(iterable) if stream is None else stream
    if stream is None:
        return unfused_items(site, iterable, one_at_a_time(iterable))
    if is_exporting() and not isinstance(stream, Resumed):
        if may_become_scan(stream):
            return ExportDriver(site, stream)
        return iterable.realise() if stream is iterable else iterable
    if len(stream) < (FEWEST_STEPS if current.options.strict else SHORTEST_TIME_LOOP):
        return iterable.realise() if stream is iterable else iterable
    driver = ForDriver(site, stream)
    if isinstance(stream, Resumed) and current.options.strict:
        driver.account.only_warns |= ran_under_strict(site, stream)
    return driver
