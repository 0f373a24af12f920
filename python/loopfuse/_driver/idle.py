"""Spares the cost of rewritten code to calls in which it has nothing to do.

Rewritten code looks at every callee for loops. In a small model that takes as long as the tensors.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loopfuse._driver.back_off import BackOff
from loopfuse._driver.modes import modes_in_brief
from loopfuse._plan.scalars import is_array
from loopfuse._session import StepCounts, current

FEWEST_IDLE_CALLS = 6  # with like arguments, before the original code gets some
IDLE_CALLS_AFTER_WORK = 256  # likewise, once such a call has fused
CALLS_PER_LOOK = 31  # a look then adds about 3%; a prime, so that no schedule hides from it
MOST_CALLS_PER_LOOK = 241  # in the end; likewise a prime
MOST_KINDS = 256  # of arguments
MOST_PARTS, MOST_DEPTH = 16, 3  # of a container among the arguments
_TENSORS = frozenset({Tensor, nn.Parameter})
_PLAIN = frozenset({type(None), bool, str, torch.device, torch.dtype})
_SMALL_NUMBERS = frozenset(range(-1, 8))


def _kind_of(value: Any, depth: int = 0) -> Any:
    """What of an argument may decide whether there is a loop, how long it is, and if it fuses.

    Sizes and numbers count by their order of magnitude, since many are new in each call.
    """
    kind = type(value)
    if kind in _TENSORS:
        return value.dtype, value.is_cpu, *map(int.bit_length, value.shape)
    if kind in _PLAIN:
        return value
    if kind is int or kind is float:
        return value if value in _SMALL_NUMBERS else (kind, math.frexp(value)[1])
    if isinstance(value, nn.Module):
        return id(value), *[flag for flag in vars(value).values() if flag is True or flag is False]
    if is_array(value):
        return kind, *map(int.bit_length, value.shape)
    parts = _parts_of(value) if depth < MOST_DEPTH else ()
    first = itertools.islice(parts, MOST_PARTS if len(parts) <= MOST_PARTS else 1)
    return kind, len(parts).bit_length(), *[_kind_of(part, depth + 1) for part in first]


def _parts_of(value: Any) -> Collection[Any]:
    """Without running any of the user's code."""
    if type(value) in (list, tuple, range):
        return value
    if issubclass(type(value), tuple):
        return [*tuple.__iter__(value)]
    if issubclass(type(value), dict):
        return dict.values(value)
    try:
        return dict.values(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return ()


def _key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if calls with such arguments cannot be told apart."""
    try:
        named = kwargs and (*kwargs, *map(_kind_of, kwargs.values()))
        return modes_in_brief(), *map(_kind_of, args), named or ()
    except (OverflowError, RuntimeError, TypeError):  # nested or traced tensors have no plain shape
        return None


class Work(NamedTuple):
    fused_steps: int
    eager_steps: int
    open_cases: int


def work_so_far() -> Work:
    return Work(StepCounts.fused, StepCounts.eager, current.open_cases)


@dataclass(slots=True)
class _Idleness:
    looks: BackOff
    eager_steps: int = 0  # of each call, in loops that are refused or too short to gain


def _looks(patience: int) -> BackOff:
    return BackOff(patience, CALLS_PER_LOOK - 1, MOST_CALLS_PER_LOOK - 1)


class IdleCalls:
    """Of one compiled function: those that fuse no step."""

    def __init__(self) -> None:
        self._kinds: dict[Any, _Idleness] = {}

    def skips(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the original function is to take this call."""
        idleness = self._kinds.get(_key(args, kwargs)) if self._kinds else None
        if idleness is None or not idleness.looks.skips():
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
            if self._kinds and (idleness := self._kinds.get(_key(args, kwargs))) is not None:
                # Something else than these arguments decides about its loops.
                idleness.looks = _looks(IDLE_CALLS_AFTER_WORK)
            return
        if (key := _key(args, kwargs)) is None:
            return
        if len(self._kinds) >= MOST_KINDS:
            self._kinds.clear()
        if (idleness := self._kinds.get(key)) is None:
            idleness = self._kinds[key] = _Idleness(_looks(FEWEST_IDLE_CALLS))
        idleness.looks.note_failure()
        idleness.eager_steps = now.eager_steps - before.eager_steps


# For each frame below, by instruction: how often it has made that call.
by_frame: dict[int, dict[int, int]] = {}
_LONG_LOOPS = -1  # in the place of an instruction: how many had been met at first


class RepeatedCalls:
    """The calls that one frame makes in a loop over time that PyTorch runs.

    While this lives, most of them go to the original code, until a look finds a loop in one.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame = id(frame)
        self._entry: dict[int, int] = {_LONG_LOOPS: current.long_loops}
        by_frame[self._frame] = self._entry

    def __del__(self) -> None:
        if by_frame.get(self._frame) is self._entry:
            del by_frame[self._frame]


def is_idle_call(frame: FrameType) -> bool:
    if (calls := by_frame.get(id(frame))) is None:
        return False
    count = calls[frame.f_lasti] = calls.get(frame.f_lasti, -1) + 1
    return count % CALLS_PER_LOOK != 0 and calls[_LONG_LOOPS] == current.long_loops
