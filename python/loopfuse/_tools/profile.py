"""`loopfuse.profile`."""

import collections
import functools
import linecache
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from loopfuse._errors import Line, Place
from loopfuse._reports import visible_place
from loopfuse._session import Observer, observed_by
from loopfuse._source.origins import is_library_frame
from loopfuse._tools.explain import Collector, LoopReport
from loopfuse._tools.trial import (
    autograd_nodes,
    backward_of,
    compiled,
    named_tensors,
    trainable,
    untouched,
)

ROUNDS = 3
COSTLIEST_LINES = 5


@dataclass
class Times:
    """In seconds."""

    forward: float = 0.0
    backward: float = 0.0


@dataclass
class LoopProfile:
    file: str
    line: int
    function: str
    fused: bool
    reason: str | None
    eager: Times
    compiled: Times
    #: For a loop that did not fuse: the file, line and seconds of its costliest source lines.
    lines: list[tuple[str, int, float]] = field(default_factory=list)


@dataclass(repr=False)
class Profile:
    loops: list[LoopProfile]
    eager: Times  #: of the whole call
    compiled: Times
    compile_time: float  #: what the first call took beyond a later one

    def __repr__(self) -> str:
        def table(eager: Times, ours: Times) -> list[str]:
            pairs = {
                "forward": (eager.forward, ours.forward),
                "backward": (eager.backward, ours.backward),
            }
            return [
                f"  {name:8}  eager {1e3 * a:9.2f} ms   compiled {1e3 * b:9.2f} ms   {a / b:6.1f}x"
                for name, (a, b) in pairs.items()
                if b > 0
            ]

        lines = []
        for loop in self.loops:
            state = "fused" if loop.fused else "not fused"
            lines += [
                f"{loop.file}:{loop.line}: {loop.function}, {state}",
                *table(loop.eager, loop.compiled),
            ]
            lines += [f"  {text}" for text in (loop.reason or "").splitlines()]
            for file, number, seconds in loop.lines:
                text = linecache.getline(file, number).strip()
                lines.append(f"  {1e3 * seconds:9.2f} ms  {file}:{number}: {text}")
        lines += ["The whole call", *table(self.eager, self.compiled)]
        return "\n".join(
            [*lines, f"Compiling, which only the first call pays: {self.compile_time:.2f} s"]
        )


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class _Clock(Observer):
    """Times each loop. Its backward is that of the autograd nodes which it created."""

    is_timing = True

    def __init__(self, forbids_fusion: bool) -> None:
        self.forbids_fusion = forbids_fusion
        self.times: dict[Line, Times] = collections.defaultdict(Times)
        self.running: list[Line] = []
        self._owners: dict[int, list[Line]] = collections.defaultdict(list)
        self._since: tuple[float, list[Line]] = 0.0, []

    def entered(self, place: Place, lifetime: object) -> None:
        line = visible_place(place).line
        self.running.append(line)
        weakref.finalize(lifetime, self._left, line, torch.autograd._get_sequence_nr(), _now())

    def _left(self, line: Line, first_node: int, start: float) -> None:
        self.times[line].forward += _now() - start
        self.running.remove(line)
        for number in range(first_node, torch.autograd._get_sequence_nr()):
            self._owners[number].append(line)

    def _switch(self, owners: list[Line], *_: Any) -> None:
        now = _now()
        for line in self._since[1]:
            self.times[line].backward += now - self._since[0]
        self._since = now, owners

    def measure(self, model: Any, args: Any, kwargs: Any) -> dict[Line, Times]:
        with untouched(model, args, kwargs), observed_by(self):
            outputs = list(named_tensors("", model(*args, **kwargs)).values())
            backward = backward_of(outputs, trainable(model, args, kwargs, outputs))
            hooks = [
                node.register_prehook(
                    functools.partial(self._switch, self._owners[node._sequence_nr()])
                )
                for node in autograd_nodes(outputs)
            ]
            backward()
            self._switch([])
            for hook in hooks:
                hook.remove()
        return self.times


def _time_whole_call(model: Any, args: Any, kwargs: Any, is_eager: bool) -> Times:
    """As a stopwatch would: with no hook on any node, and for eager, the original code."""
    observer = Observer()
    observer.wants_eager, observer.is_timing = is_eager, True
    with untouched(model, args, kwargs), observed_by(observer):
        start = _now()
        result = model(*args, **kwargs)
        forward = _now() - start
        outputs = list(named_tensors("", result).values())
        backward = backward_of(outputs, trainable(model, args, kwargs, outputs))
        start = _now()
        has_backward = bool(backward())
        del result, outputs, backward  # a plain backward would have freed the graph as it went
        return Times(forward, _now() - start if has_backward else 0.0)


def _time_lines(model: Any, args: Any, kwargs: Any) -> dict[Line, collections.Counter[Line]]:
    """The time on each of the user's lines, library calls included, for each loop around it."""
    clock = _Clock(forbids_fusion=True)
    spent: dict[Line, Any] = collections.defaultdict(collections.Counter)
    where, since = Line("", 0), 0.0

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal where, since
        if is_library_frame(frame):
            return None
        for loop in clock.running:
            spent[loop][where] += _now() - since
        frame = frame.f_back if event == "return" and frame.f_back else frame
        where, since = Line(frame.f_code.co_filename, frame.f_lineno), _now()
        return trace

    previous = sys.gettrace()
    with untouched(model, args, kwargs), observed_by(clock):
        sys.settrace(trace)
        try:
            model(*args, **kwargs)
        finally:
            sys.settrace(previous)
    return spent


def _fastest(runs: Sequence[Times]) -> Times:
    return Times(min(run.forward for run in runs), min(run.backward for run in runs))


def _within(part: Times, whole: Times) -> Times:
    """Timing a loop slows it a little."""
    return Times(min(part.forward, whole.forward), min(part.backward, whole.backward))


def profile(model: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` and its backward, loop by loop, eager beside compiled.

    The model may be plain or compiled, and is left as it was. Print the result, or read `.loops`,
    `.eager`, `.compiled` and `.compile_time`.
    """
    model = compiled(model)
    first = _time_whole_call(model, args, kwargs, is_eager=False)
    collector = Collector()
    with untouched(model, args, kwargs), observed_by(collector):
        model(*args, **kwargs)
    sides = (True, False)  # eager and compiled, which take turns
    calls = [[_time_whole_call(model, args, kwargs, side) for side in sides] for _ in range(ROUNDS)]
    eager, warm = map(_fastest, zip(*calls, strict=True))
    rounds = [[_Clock(side).measure(model, args, kwargs) for side in sides] for _ in range(ROUNDS)]
    reports = collector.loops
    spent = (
        {} if all(report.fused for report in reports.values()) else _time_lines(model, args, kwargs)
    )

    def describe(line: Line, report: LoopReport) -> LoopProfile:
        costliest = spent[line].most_common(COSTLIEST_LINES) if not report.fused else []
        theirs, ours = [
            _within(_fastest([run[line] for run in runs]), whole)
            for runs, whole in zip(zip(*rounds, strict=True), (eager, warm), strict=True)
        ]
        lines = [(*where, float(seconds)) for where, seconds in costliest]
        return LoopProfile(*line, report.function, report.fused, report.reason, theirs, ours, lines)

    compile_time = max(first.forward + first.backward - warm.forward - warm.backward, 0.0)
    return Profile([describe(*pair) for pair in reports.items()], eager, warm, compile_time)
