"""What became of one run of a loop: counted for `stats`, and reported if it was not fused."""

import ast
import functools
from types import FrameType
from typing import Any

from loopfuse._capture.interpreter.syntax import ALWAYS_UNROLLED
from loopfuse._driver.history import History
from loopfuse._driver.state_probe import Findings, StateProbe
from loopfuse._errors import (
    DependsOnValues,
    LoopEnds,
    NotTimeLoop,
    PicksObject,
    RecordingRaised,
    Refusal,
    StepRaised,
    StepsDiffer,
)
from loopfuse._plan.site import Site
from loopfuse._reports import report
from loopfuse._session import StepCounts, current

SHORTEST_TIME_LOOP = 4  # fewer steps are gates or directions
MOST_UNLIKE_LAYERS = 8  # that differ in their shapes, as the levels of a pyramid do
MOST_LAYERS_WITH_DATA = 16  # that each take a slice of a tensor, as stacked cells do
MOST_LAYERS = 64

# What code calls that jumps from one event to the next.
_EVENT_QUEUES = {"heappop", "heappush", "heapreplace", "insort", "PriorityQueue"}
_FINDS_EARLIEST = {"argmin", "min"}
_EVENT_ADVICE = "if it goes from one spike to the next, simulate it with `loopfuse.events`"


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:
        snapshot.clear()  # before Python 3.13 it would keep every value alive
    return variables


@functools.lru_cache(maxsize=1024)
def _names_called_in(loop: ast.For | ast.While) -> set[str]:
    functions = (node.func for node in ast.walk(loop) if isinstance(node, ast.Call))
    return {getattr(function, "attr", getattr(function, "id", "")) for function in functions}


def _is_event_driven(loop: ast.For | ast.While, refusal: Refusal) -> bool:
    called = _names_called_in(loop)
    waits = isinstance(refusal, DependsOnValues) and not called.isdisjoint(_FINDS_EARLIEST)
    return waits or not called.isdisjoint(_EVENT_QUEUES)


def is_over_time(findings: Findings, refusal: Refusal, length: int | None) -> bool:
    if findings.walks_layers or isinstance(refusal, PicksObject):
        most = MOST_LAYERS_WITH_DATA if findings.slices_tensor else MOST_LAYERS
        if (length or 0) <= most:
            return False
    is_short = length is not None and length <= MOST_UNLIKE_LAYERS
    if isinstance(refusal, StepsDiffer) and is_short and not findings.slices_tensor:
        return False
    # A sum over instances or lags is refused for these reasons, and one over time for others.
    is_ragged = isinstance(refusal, StepsDiffer | DependsOnValues | PicksObject)
    return findings.has_state or (findings.has_sums and not is_ragged)


class Account:
    def __init__(self, site: Site, history: History, length: int | None) -> None:
        self.site, self._history, self.length = site, history, length
        self.fused = 0
        self.refusal: Refusal | None = None  # the latest
        self.only_warns = False  # the first release ran this loop without raising
        self.is_time_loop = True if site.is_function else None  # None while unknown
        self._counted = 0  # steps
        self._is_reported = False
        self._reports_last = False  # so that PyTorch's own error, in a later step, comes first
        self._long_loops = current.long_loops
        self._probe: StateProbe | None = None

    def holds_time_loop(self) -> bool:
        return current.long_loops > self._long_loops and not self.site.is_function

    def note_launch(self, steps: int, position: int) -> None:
        self.is_time_loop = True
        self.fused += steps
        self._counted += steps
        StepCounts.fused += steps
        current.time_loops += 1
        self._note_length(steps)
        self.count(position)

    def note_failed_launch(self, refusal: Refusal) -> None:
        self.note_refusal(refusal)
        self.is_time_loop = True
        self._reports_last = isinstance(refusal, StepRaised)

    def note_refusal(self, refusal: Refusal) -> None:
        if not isinstance(refusal, LoopEnds):
            self.refusal = refusal.copy()

    def note_short(self) -> None:
        """The whole loop stays in PyTorch by choice. Only a tool is told."""
        self.is_time_loop, self.refusal = True, None
        current.time_loops += 1
        if current.observer is not None:
            reason = "it is so short that PyTorch is faster"
            report(self.site.place, Refusal(reason, "pass `strict=True`"))

    def count(self, steps: int) -> None:
        """That many steps have run in all."""
        if self.is_time_loop and not self.holds_time_loop():
            StepCounts.eager += max(steps - self._counted, 0)
            self._counted = max(steps, self._counted)

    def examine(self, frame: FrameType, position: int) -> None:
        """Find out whether the loop is over time. That may take another call, a step later."""
        refusal, findings = self.refusal, self._history.findings
        if self.is_time_loop is not None or (self.length or position + 1) < SHORTEST_TIME_LOOP:
            return
        if refusal is None or self.holds_time_loop() or self._is_plainly_not_over_time(refusal):
            self.is_time_loop = False
            return
        if refusal.cause not in findings and self._probe is None:
            assert not callable(self.site.loop)
            self._probe = StateProbe(self.site.loop, variables_of(frame), frame.f_globals)
            return
        if self._probe is not None:
            findings[refusal.cause], self._probe = self._probe.findings(), None
        self.is_time_loop = is_over_time(findings[refusal.cause], refusal, self.length)

    def _is_plainly_not_over_time(self, refusal: Refusal) -> bool:
        if isinstance(refusal, PicksObject):
            return (self.length or 0) <= MOST_LAYERS_WITH_DATA
        return isinstance(refusal, NotTimeLoop)

    def report_early(self, position: int) -> None:
        if not self._reports_last:
            self.report(position)

    def report(self, position: int) -> None:
        """If it is a loop over time, and PyTorch takes most of its steps."""
        steps, refusal = self.length or position, self.refusal
        is_long = steps >= SHORTEST_TIME_LOOP or self.site.is_function
        is_mostly_eager = 2 * self.fused < steps
        self.only_warns |= not is_mostly_eager  # a `while` may yet become so
        is_due = self.is_time_loop and is_long and is_mostly_eager
        if refusal is None or not is_due or self._is_reported or self.holds_time_loop():
            return
        self._is_reported = True
        self._note_length(steps)
        if isinstance(refusal, RecordingRaised):  # PyTorch has since run that step
            refusal = refusal.as_bug()
        is_per_step_layer = isinstance(refusal, PicksObject) and steps <= MOST_LAYERS
        refusal.only_warns |= self.only_warns or is_per_step_layer
        if not callable(self.site.loop) and _is_event_driven(self.site.loop, refusal):
            refusal.advice += f"; or, {_EVENT_ADVICE}"
        report(self.site.place, refusal)

    def _note_length(self, steps: int) -> None:
        if steps > ALWAYS_UNROLLED:
            self._long_loops = current.long_loops = current.long_loops + 1
