"""`loopfuse.interpolate`: recorded values as a function of time."""

from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._capture.interpreter import library
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._plan.recording import CURVATURES

_KINDS = ("linear", "cubic", "previous")


def _shifted(rows: Tensor, distance: int) -> tuple[Tensor, Tensor]:
    """The row so far before each, and the one so far after it. Zero where there is none."""
    blank = torch.zeros_like(rows[:distance])
    return torch.cat([blank, rows[:-distance]]), torch.cat([rows[distance:], blank])


def _solve_tridiagonal(lower: Tensor, middle: Tensor, upper: Tensor, sides: Tensor) -> Tensor:
    """By cyclic reduction, in operations on whole tensors. The diagonal must dominate."""
    distance = 1
    while distance < len(sides):
        lower, upper, sides = lower / middle, upper / middle, sides / middle
        (lower_before, lower_after), (upper_before, upper_after), (before, after) = (
            _shifted(rows, distance) for rows in (lower, upper, sides)
        )
        middle = 1 - lower * upper_before - upper * lower_after
        sides = sides - lower * before - upper * after
        lower, upper = -lower * lower_before, -upper * upper_after
        distance *= 2
    return sides / middle


def _curvatures(times: Tensor, values: Tensor) -> Tensor:
    """The second derivative at each knot, of the spline whose first two pieces are one cubic, as
    are its last two.
    """
    gaps = times.diff().to(values.real.dtype).view(-1, *[1] * (values.dim() - 1))
    bends = (values.diff(dim=0) / gaps).diff(dim=0)
    if len(times) <= 3:  # a line or a parabola
        return (2 * bends / gaps.sum(0)).sum(0).expand_as(values).clone()
    before, after = gaps[:-1], gaps[1:]
    first, last = gaps[0] / gaps[1], gaps[-1] / gaps[-2]
    lower, middle, upper = before.clone(), 2 * (before + after), after.clone()
    # The curvatures at both ends follow from their neighbours', and so leave the system.
    lower[0], upper[-1] = 0, 0
    middle[0], upper[0] = middle[0] + gaps[0] * (1 + first), upper[0] - gaps[0] * first
    middle[-1], lower[-1] = middle[-1] + gaps[-1] * (1 + last), lower[-1] - gaps[-1] * last
    inner = _solve_tridiagonal(lower, middle, upper, 6 * bends)
    start = inner[0] + first * (inner[0] - inner[1])
    end = inner[-1] + last * (inner[-1] - inner[-2])
    return torch.cat([start[None], inner, end[None]])


def _record_curvatures(interpreter: Interpreter, times: Tensor, values: Tensor) -> Any:
    """As one call, which PyTorch then makes once for all steps."""
    return interpreter.recorder.record_function(CURVATURES, _curvatures, times=times, values=values)


library.NAMED_HANDLERS[__name__, _curvatures.__name__] = _record_curvatures


class Interpolation(nn.Module):
    """What `interpolate` returns. Pickles name it."""

    times: Tensor
    values: Tensor

    def __init__(self, times: Tensor, values: Tensor, kind: str) -> None:
        super().__init__()
        self.kind = kind
        for name, tensor in (("times", times), ("values", values)):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.kind}, values={tuple(self.values.shape)}"

    def forward(self, t: Tensor | float) -> Tensor:
        times, values = self.times, self.values
        own = times.dtype if times.is_floating_point() else torch.float64
        if not isinstance(t, Tensor):
            t = torch.full((), t, dtype=torch.promote_types(own, torch.float32))
        dtype = torch.promote_types(own, t.dtype)
        knots, flat = times.to(dtype), t.to(times.device, dtype).reshape(-1)
        piece = torch.searchsorted(knots.detach().contiguous(), flat.detach(), right=True) - 1
        shape = (*t.shape, *values.shape[1:])
        if self.kind == "previous":
            return values.index_select(0, piece.clamp(min=0)).reshape(shape)

        piece = piece.clamp(0, len(knots) - 2)
        start = knots.index_select(0, piece)
        gap = knots.index_select(0, piece + 1) - start
        by_time = (-1, *[1] * (values.dim() - 1))
        after = ((flat - start) / gap).clamp(0, 1).to(values.real.dtype).view(by_time)
        before = 1 - after
        result = before * values.index_select(0, piece) + after * values.index_select(0, piece + 1)
        if self.kind == "cubic":
            curvatures = _curvatures(times, values)
            bend = (before**3 - before) * curvatures.index_select(0, piece)
            bend = bend + (after**3 - after) * curvatures.index_select(0, piece + 1)
            result = result + (gap * gap / 6).to(after.dtype).view(by_time) * bend
        return result.reshape(shape)


def interpolate(times: Tensor, values: Tensor, kind: str = "linear") -> Interpolation:
    """A function of time through recorded values, which fuses in a solver or a loop.

    Args:
        times: Strictly increasing, and not necessarily even.
        values: With time as the first axis. Gradients reach them, and later edits show.
        kind: "linear"; "cubic", for a not-a-knot spline; or "previous", which holds each value
            until the next time.

    Returns:
        A module. Given a time, or a tensor of times, it returns the values there, with the axes of
        the times first. Outside `times` it holds the first or the last value.

    Raises:
        TypeError: `times` or `values` is no tensor, or holds the wrong kind of number.
        ValueError: `times` is not increasing, or does not fit `values`; or `kind` is unknown.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}")
    for name, tensor in (("times", times), ("values", values)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if times.is_complex() or times.dtype is torch.bool:
        raise TypeError(f"times must be real numbers, not {times.dtype}")
    if kind != "previous" and not (values.is_floating_point() or values.is_complex()):
        raise TypeError(f"{kind} interpolation needs floating point values, not {values.dtype}")
    if times.dim() != 1 or times.shape != values.shape[:1]:
        raise ValueError(
            f"times must have one entry for each along the first axis of values, but their shapes "
            f"are {tuple(times.shape)} and {tuple(values.shape)}"
        )
    if len(times) < (fewest := 1 if kind == "previous" else 2):
        raise ValueError(f"{kind} interpolation needs at least {fewest} times, not {len(times)}")
    if not ((times.diff() > 0).all() and times.isfinite().all()):
        raise ValueError("times must be finite and strictly increasing")
    return Interpolation(times.to(values.device), values, kind)
