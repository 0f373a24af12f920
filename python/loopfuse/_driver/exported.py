"""Takes a `for` loop through `torch.export`: as a scan if it can, and otherwise step by step."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from loopfuse._capture.record import TOO_DEEP, Offer
from loopfuse._driver.consumers import OFFER, offer_in
from loopfuse._errors import HoldsLongerLoop, NotTimeLoop, Refusal
from loopfuse._export.call import ExportedCall, running
from loopfuse._export.step_list import with_plain_lists
from loopfuse._export.steps import FirstStepDiffers, export_steps
from loopfuse._export.tracer import ranges_of_sizes
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream
from loopfuse._plan.symbolic import Span, example_of, is_free
from loopfuse._reports import report
from loopfuse._run.pending import Pending

MOST_PEELED = 3  # first steps that are written out, as one is that finds a state still unset
SHORTEST_FIXED_SCAN = 17  # a shorter loop is as good unrolled, which more runtimes take


def run_exported(call: Callable[[], Any]) -> Any:
    """For the outermost compiled call."""
    running.call = ExportedCall(ranges_of_sizes())
    try:
        result = with_plain_lists(call())
        running.call.finish()
        return result
    finally:
        running.call = ExportedCall()


def may_become_scan(stream: Stream) -> bool:
    return not stream.is_shorter(SHORTEST_FIXED_SCAN)


class ExportDriver:
    def __init__(self, site: Site, stream: Stream) -> None:
        self.site, self.stream, self.position = site, stream, 0
        self._refusal: Refusal | None = None

    def remaining(self) -> int:
        """In the example."""
        return int(example_of(self.stream.size())) - self.position

    def __iter__(self) -> Iterator[Any]:
        stream = self.stream
        while not stream.is_endless():
            yield OFFER
            if self._refusal is None:
                stream.close()
                return
            if self.position == MOST_PEELED or self.remaining() < 2:
                break
            self.position += 1
            yield stream.item(self.position - 1)
        self._report()
        for column in stream.columns():
            column.order = column.order.fixed() if isinstance(column.order, Span) else column.order
        while stream.has(self.position):
            self.position += 1
            yield stream.item(self.position - 1)
        stream.close()

    def _report(self) -> None:
        refusal = self._refusal
        is_over_time = is_free(self.stream.size()) or not isinstance(
            refusal, NotTimeLoop | HoldsLongerLoop
        )
        if refusal is not None and is_over_time:
            report(self.site.place, refusal)

    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Called by the rewritten loop, as a Driver is. No list has pending blocks here."""
        frame, steps = sys._getframe(1), self.remaining()
        offer = offer_in(frame, cells, self.site, self.stream, self.position, steps)
        return self.take(offer)

    def take(self, offer: Offer) -> dict[str, Any]:
        """Returns the variables to assign."""
        is_primed, self._refusal = isinstance(self._refusal, FirstStepDiffers), None
        try:
            return export_steps(offer, self.stream.size() - self.position, is_primed)
        except Refusal as refusal:
            self._refusal = refusal.copy()
        except RecursionError:
            self._refusal = TOO_DEEP.copy()
        return {}
