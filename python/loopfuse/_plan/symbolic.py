"""Sizes that `torch.export` leaves free.

Such a size is a symbol with the example's value. Whatever Python asks of it becomes a *guard* of
the exported program, and `len` or `range` fix it altogether.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from loopfuse._errors import FallbackWarning, Line
from loopfuse._source.origins import user_place

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN_TENSORS = (Tensor, FakeTensor)  # the second has no values, and is what an export runs on


def shape_env() -> Any:
    """What keeps the symbols and guards of this thread's export. None outside one."""
    if not torch.compiler.is_exporting():
        return None
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return None if mode is None else mode.shape_env


def is_exporting() -> bool:
    return shape_env() is not None


def unguarded() -> contextlib.AbstractContextManager[Any]:
    """For our own work with the example's sizes, on which the program must not depend."""
    return contextlib.nullcontext() if (env := shape_env()) is None else env.suppress_guards()


def example_of(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLS) else number


def is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def warn_of_fixed_length(line: Line, cause: str, advice: str) -> None:
    message = (
        f"{cause}, so the exported program has only the example's length.\n"
        f"To keep the length free, {advice}."
    )
    warnings.warn_explicit(message, FallbackWarning, *line)


@dataclass(frozen=True, eq=False)
class Span(Sequence[Any]):
    """A range whose start or length is free. A `for` statement keeps them so."""

    start: Any
    size: Any
    step: int

    @property
    def stop(self) -> Any:
        return self.start + self.size * self.step

    def fixed(self) -> range:
        return range(self.start, self.stop, self.step)

    def _as_range(self) -> range:
        if is_free(self.size):
            cause = "the numbers of a range are taken one by one"
            advice = "write a `for` statement over it, or use `torch.arange`"
            warn_of_fixed_length(user_place().line, cause, advice)
        return self.fixed()

    def __len__(self) -> int:
        return len(self._as_range())

    def __iter__(self) -> Iterator[int]:
        return iter(self._as_range())

    def __reversed__(self) -> Any:
        return self[::-1]

    def __getitem__(self, key: Any) -> Any:
        if key == slice(None, None, -1):
            return Span(self.start + (self.size - 1) * self.step, self.size, -self.step)
        if isinstance(key, slice) and key.stop is key.step is None and (key.start or 0) >= 0:
            skipped = key.start or 0
            return Span(self.start + skipped * self.step, self.size - skipped, self.step)
        return self._as_range()[key]


def span(*bounds: Any) -> range | Span:
    """`range`. Its start and its stop may be free."""
    if not any(map(is_free, bounds[:2])) or not range(*map(example_of, bounds)):
        return range(*bounds)
    start, stop = bounds[:2] if len(bounds) > 1 else (0, bounds[0])
    stride = int(bounds[2]) if len(bounds) > 2 else 1
    distance = stop - start if stride > 0 else start - stop
    return Span(start, (distance + abs(stride) - 1) // abs(stride), stride)
