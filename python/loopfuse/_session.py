"""The options in force on this thread, and the counters behind `stats`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from loopfuse import _core
from loopfuse._errors import Place, Refusal


@dataclass(frozen=True)
class Options:
    strict: bool = False
    memory: str = "auto"

    def __post_init__(self) -> None:
        if self.memory not in ("auto", "low"):
            raise ValueError(f'memory must be "auto" or "low", not {self.memory!r}')


class StepDescription(NamedTuple):
    """What `explain` says of a step, beside what the core knows."""

    place: Place
    carried: list[str]
    moved: list[str]  # the calls that run in PyTorch, ahead of the kernel or behind it
    hosted: list[str]  # those that the kernel has PyTorch run


class Observer:
    """A tool. While one is active, a loop that does not fuse is reported to it, not to the user."""

    wants_eager = False  # run the original code
    forbids_fusion = False  # run the rewritten code, but every step in PyTorch
    is_timing = False  # then the call runs as a warm one would, with no tracing

    def entered(self, place: Place, lifetime: object) -> None:
        """The loop lasts as long as `lifetime` lives."""

    def fell_back(self, place: Place, refusal: Refusal) -> None:
        pass

    def launched(self, step: StepDescription, variant: _core.Variant, steps: int) -> None:
        pass


class _Current(threading.local):
    options = Options()
    observer: Observer | None = None  # of explain, verify or profile
    is_compiled = False  # whether compiled code is running
    idle_model: object = None  # whose original is running in its place; see _driver/idle.py
    calls = 0  # of compiled code, from code that is not
    time_loops = 0  # met so far, fused or not
    open_cases = 0  # loops met so far that did not fuse, but that the next call may fuse
    long_loops = 0  # time loops met so far: a loop around one is not itself over time


current = _Current()


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    previous, current.observer = current.observer, observer
    try:
        yield
    finally:
        current.observer = previous


@dataclass(frozen=True)
class Stats:
    """Totals for this process."""

    compiles: int  #: kernels built by the C++ compiler
    cache_hits: int  #: kernels found already built
    fused_steps: int  #: loop steps run by kernels
    eager_steps: int  #: steps of time loops run by PyTorch


class StepCounts:
    fused = 0
    eager = 0


def stats() -> Stats:
    """Return how many kernels were built and how many steps ran fused, so far in this process."""
    return Stats(*_core.cache_counters(), StepCounts.fused, StepCounts.eager)
