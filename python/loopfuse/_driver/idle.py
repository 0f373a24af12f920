"""Spares the cost of rewritten code to calls in which it has nothing to do.

Rewritten code looks at every callee for loops. In a small model that takes as long as the tensors.
"""

from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loopfuse._session import StepCounts, current

FEWEST_IDLE_CALLS = 6  # with like arguments, before the original code gets some
CALLS_PER_LOOK = 32  # so that a look, at twice the cost of a call, adds 3%
MOST_KINDS = 256  # of arguments


def _kind_of(value: Any) -> Any:
    """What of an argument may decide whether there is a loop, and how long it is."""
    if type(value) is Tensor:
        return None if value.is_nested else value.shape
    if isinstance(value, nn.Module):
        return id(value), vars(value).get("training")
    if type(value) in (list, tuple):
        return len(value), *(item.dim() for item in value[:1] if type(item) is Tensor)
    return value if type(value) in (int, bool, str) else type(value)


def _key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return torch.is_grad_enabled(), *map(_kind_of, args), *kwargs, *map(_kind_of, kwargs.values())


class Work(NamedTuple):
    fused_steps: int
    eager_steps: int
    open_cases: int


def work_so_far() -> Work:
    return Work(StepCounts.fused, StepCounts.eager, current.open_cases)


@dataclass(slots=True)
class _Idleness:
    calls: int = 0
    eager_steps: int = 0  # of each, in loops that are too short to gain


class IdleCalls:
    """Of one compiled function: those that fuse no step, and report no loop."""

    def __init__(self) -> None:
        self._kinds: dict[Any, _Idleness] = {}

    def skips(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the original function is to take this call."""
        idleness = self._kinds.get(_key(args, kwargs)) if self._kinds else None
        if idleness is None or idleness.calls < FEWEST_IDLE_CALLS:
            return False
        idleness.calls += 1
        if idleness.calls % CALLS_PER_LOOK == 0:
            return False
        StepCounts.eager += idleness.eager_steps
        return True

    def note(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], before: Work, result: Any
    ) -> None:
        """The rewritten function has taken this call."""
        now = work_so_far()
        is_lazy = isinstance(result, GeneratorType)  # its loop is yet to run
        if now.fused_steps > before.fused_steps or now.open_cases > before.open_cases or is_lazy:
            if self._kinds:
                self._kinds.pop(_key(args, kwargs), None)
            return
        if len(self._kinds) >= MOST_KINDS:
            self._kinds.clear()
        idleness = self._kinds.setdefault(_key(args, kwargs), _Idleness())
        idleness.calls += idleness.calls < FEWEST_IDLE_CALLS
        idleness.eager_steps = now.eager_steps - before.eager_steps


# For each frame below, by instruction: how many loops had been met when it first made that call.
by_frame: dict[int, dict[int, int]] = {}


class RepeatedCalls:
    """The calls that one frame makes in a loop over time that PyTorch runs.

    Each is looked into once more. If no loop turns up, it goes to the original code from then on.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame = id(frame)
        self._entry: dict[int, int] = {}
        by_frame[self._frame] = self._entry

    def __del__(self) -> None:
        if by_frame.get(self._frame) is self._entry:
            del by_frame[self._frame]


def is_idle_call(frame: FrameType) -> bool:
    if (calls := by_frame.get(id(frame))) is None:
        return False
    if (loops := calls.get(frame.f_lasti)) is None:
        calls[frame.f_lasti] = current.time_loops
    return loops == current.time_loops
