"""The options in force on this thread, and the counters behind `stats`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loopfuse import _core

if TYPE_CHECKING:
    from loopfuse._tools.observer import Observer


@dataclass(frozen=True)
class Options:
    strict: bool = False
    memory: str = "auto"

    def __post_init__(self) -> None:
        if self.memory not in ("auto", "low"):
            raise ValueError(f'memory must be "auto" or "low", not {self.memory!r}')


class _Current(threading.local):
    options = Options()
    observer: "Observer | None" = None  # of explain, verify or profile
    is_compiled = False  # whether compiled code is running
    time_loops = 0  # met so far, fused or not
    long_loops = 0  # time loops met so far: a loop around one is not itself over time


current = _Current()


@contextmanager
def observed_by(observer: "Observer") -> Iterator[None]:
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
