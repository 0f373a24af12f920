"""Takes a `for` loop through `torch.export`: as a scan if it can, and otherwise step by step."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA, TOO_DEEP, Offer
from loopfuse._driver.consumers import OFFER, offer_in
from loopfuse._errors import HoldsLongerLoop, NotTimeLoop, Refusal
from loopfuse._export.steps import export_steps
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream
from loopfuse._plan.symbolic import Span, example_of, is_free
from loopfuse._reports import report
from loopfuse._run.effects import LoopFrame
from loopfuse._run.pending import Pending

MOST_PEELED = 3  # first steps that are written out, as one is that finds a state still unset


def may_become_scan(stream: Stream) -> bool:
    """A short loop of fixed length is as good unrolled, and more runtimes take that."""
    return not stream.is_shorter(MOST_LAYERS_WITH_DATA + 1)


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
        """Called by the rewritten loop."""
        frame, steps = sys._getframe(1), self.remaining()
        offer = offer_in(frame, cells, self.site, self.stream, self.position, steps)
        return self.consider(offer, LoopFrame(offer.variables))

    def consider(self, offer: Offer, frame: LoopFrame) -> dict[str, Any]:
        self._refusal = None
        try:
            return export_steps(offer, self.stream.size() - self.position, self.position == 0)
        except Refusal as refusal:
            self._refusal = refusal.copy()
        except RecursionError:
            self._refusal = TOO_DEEP.copy()
        return {}
