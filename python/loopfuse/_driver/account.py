"""What became of one run of a loop: counted for `stats`, and reported if it was not fused."""

import ast
import functools
import sys
from types import FrameType

from loopfuse._capture.interpreter.syntax import ALWAYS_UNROLLED
from loopfuse._capture.record import MOST_LAYERS_WITH_DATA
from loopfuse._driver.history import History, Verdict
from loopfuse._driver.idle import RepeatedCalls
from loopfuse._driver.state_probe import (
    MOST_LAYERS,
    SHORTEST_TIME_LOOP,
    StateProbe,
)
from loopfuse._errors import (
    DependsOnValues,
    LoopEnds,
    NotTimeLoop,
    PicksObject,
    RecordingRaised,
    Refusal,
    StepRaised,
)
from loopfuse._plan.site import Site
from loopfuse._reports import report
from loopfuse._session import StepCounts, current
from loopfuse._source import names

# What code calls that jumps from one event to the next.
_EVENT_QUEUES = {"heappop", "heappush", "heapreplace", "insort", "PriorityQueue"}
_FINDS_EARLIEST = {"argmin", "min"}


@functools.lru_cache(maxsize=4096)
def _further_advice(loop: ast.For | ast.While, depends_on_values: bool) -> str:
    methods = {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}
    finds_earliest = depends_on_values and not methods.isdisjoint(_FINDS_EARLIEST)
    if finds_earliest or not _EVENT_QUEUES.isdisjoint(methods | names.names_in([loop])):
        return "; or, if it goes from one spike to the next, simulate it with `loopfuse.events`"
    return ""


class Account:
    def __init__(self, site: Site, history: History, length: int | None) -> None:
        self.site, self._history, self.length = site, history, length
        self.fused = 0
        self.refusal: Refusal | None = None  # the latest
        self.only_warns = site.only_warns  # even with `strict=True`; docs/what-fuses.md lists when
        self.is_time_loop = True if site.is_function else None  # None while unknown
        self._counted = 0  # steps
        self._is_reported = False
        self._reports_last = False  # so that PyTorch's own error, in a later step, comes first
        self._long_loops = current.long_loops
        self._probe: StateProbe | None = None
        self._next_look = 0
        self._repeated: RepeatedCalls | None = None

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

    def note_short(self, has_state: bool) -> None:
        """The whole loop stays in PyTorch by choice. Only a tool is told."""
        self.refusal = None
        if not (has_state or self.site.is_function):
            return  # later steps may yet have one
        self.is_time_loop = True
        current.time_loops += 1
        if current.observer is not None:
            reason = "it is so short that PyTorch is faster"
            report(self.site.place, Refusal(reason, "pass `strict=True`"))

    def note_early_exit(self) -> None:
        """PyTorch takes the first steps by choice, since the last run ended within them."""
        self.is_time_loop = True
        current.time_loops += 1

    def count(self, steps: int) -> None:
        """That many steps have run in all."""
        if self.is_time_loop and not self.holds_time_loop():
            StepCounts.eager += max(steps - self._counted, 0)
            self._counted = max(steps, self._counted)

    def examine(self, frame: FrameType, position: int) -> None:
        """Called after each step until it is known whether the loop is over time."""
        if self.is_time_loop is not None:
            return
        if self._probe is not None:
            if position >= self._next_look:  # doubling keeps the looks cheap
                self._next_look = 2 * position
                self._look(position)
        elif self.refusal is None or self.holds_time_loop() or self._is_plainly_not_over_time():
            self.is_time_loop = False
        elif (verdict := self._verdict()).over_time_from is not None:
            self.is_time_loop = True if position >= verdict.over_time_from else None
        elif verdict.probes.skips():
            self.is_time_loop = False
        else:
            assert not callable(self.site.loop)
            self._probe, self._next_look = StateProbe(self.site.loop, frame), position + 1

    def _is_plainly_not_over_time(self) -> bool:
        if isinstance(self.refusal, PicksObject):
            return self.length is not None and self.length <= MOST_LAYERS_WITH_DATA
        is_short = self.length is not None and self.length < SHORTEST_TIME_LOOP
        return is_short or isinstance(self.refusal, NotTimeLoop)

    def _verdict(self) -> Verdict:
        assert self.refusal is not None
        length = self.length and min(self.length, MOST_LAYERS + 1)
        return self._history.verdicts.setdefault((self.refusal.cause, length), Verdict())

    def _look(self, position: int) -> None:
        assert self._probe is not None and self.refusal is not None
        if self.holds_time_loop():
            self.is_time_loop, self._probe = False, None
        elif self._probe.is_over_time(self.refusal, self.length or position):
            self.is_time_loop, self._probe = True, None
            self._verdict().over_time_from = position if self.length is None else 0

    def close(self, position: int) -> None:
        """The loop has ended."""
        self._repeated = None
        self._history.has_held_loop |= self.holds_time_loop()
        if self._probe is not None:
            self._look(position)
        if self._probe is not None:
            self._verdict().probes.note_failure()
        self.report(position)
        self.count(position)

    def spare_calls(self, frame: FrameType) -> None:
        """PyTorch runs the rest of the loop, which is in that frame."""
        self._history.has_held_loop |= self.holds_time_loop()
        is_innermost = self.is_time_loop and not self._history.has_held_loop
        is_watched = current.observer is not None or sys.gettrace() is not None  # see unseen.py
        if is_innermost and self._repeated is None and not is_watched:
            self._repeated = RepeatedCalls(frame)

    def report_early(self, position: int) -> None:
        if not self._reports_last:
            self.report(position)

    def report(self, position: int) -> None:
        """If it is a loop over time, and PyTorch takes most of its steps."""
        steps, refusal = self.length or position, self.refusal
        is_long = steps >= SHORTEST_TIME_LOOP or self.site.is_function
        is_mostly_eager = 2 * self.fused < steps
        self.only_warns |= not is_mostly_eager  # if a `while` becomes so later, it had fused
        is_due = self.is_time_loop and is_long and is_mostly_eager
        if refusal is None or not is_due or self._is_reported or self.holds_time_loop():
            return
        self._is_reported = True
        self._note_length(steps)
        if isinstance(refusal, RecordingRaised):  # PyTorch has since run that step
            refusal = refusal.as_bug()
        refusal.only_warns |= self.only_warns or isinstance(refusal, PicksObject)
        if not callable(self.site.loop):
            refusal.advice += _further_advice(self.site.loop, isinstance(refusal, DependsOnValues))
        report(self.site.place, refusal)

    def _note_length(self, steps: int) -> None:
        if steps > ALWAYS_UNROLLED:
            self._long_loops = current.long_loops = current.long_loops + 1
