"""Tells the user of a loop that was not fused: by a warning, by an error, or through a tool."""

import linecache
import sys
import warnings
from types import CodeType, FrameType
from typing import Any

from loopfuse import _core
from loopfuse._errors import CaptureError, FallbackWarning, Place, Refusal
from loopfuse._plan.symbolic import is_exporting
from loopfuse._session import current
from loopfuse._source.origins import is_library_file, user_place

ANOMALY_MODE = Refusal(
    "anomaly detection is on, and can name a line only if PyTorch runs it",
    "call the model outside `detect_anomaly`",
    only_warns=True,
)
_OUTSIDE_THE_GRAPH = "call the model outside the graph, or once before capturing it if it is new"

_warned: set[tuple[Place, Any]] = set()
_detours: dict[int, CodeType] = {}


def while_capturing(obstacle: str) -> Refusal:
    current.open_cases += 1
    return Refusal(f"a CUDA graph is being captured, and {obstacle}", _OUTSIDE_THE_GRAPH)


def build_refusal(error: Exception | str) -> Refusal:
    if isinstance(error, _core.NotCapturable):
        current.open_cases += 1
        return Refusal(str(error), _OUTSIDE_THE_GRAPH)
    return Refusal(str(error), "run `python -m loopfuse doctor`, and mend what it finds")


def backward_refusal(error: Exception | str) -> Refusal:
    advice = build_refusal(error).advice
    return Refusal(f"its backward runs in PyTorch: {error}", advice, only_warns=True)


def note_detour(code: CodeType) -> None:
    """Even with `strict=True`, a loop that is reached through this code only warns.

    The first release did not look into such code, and so ran its loops without raising.
    """
    _detours[id(code)] = code


def _is_behind_detour() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "run_compiled":
        if id(frame.f_code) in _detours:
            return True
        frame = frame.f_back
    return False


def visible_place(place: Place) -> Place:
    """A loop in a library is reported at the user's call."""
    return user_place() if is_library_file(place.line.file) else place


def describe(place: Place, refusal: Refusal) -> str:
    """Where, why, and what to do."""
    line = place.line
    cause = line if refusal.line is None or is_library_file(refusal.line.file) else refusal.line
    is_exported = is_exporting()
    lines = [f"{place.describe()} was not {'exported as a loop' if is_exported else 'fused'}."]
    if cause != line:
        lines.append(f"At {cause.file}:{cause.number}:")
    if text := linecache.getline(*cause).strip():
        lines.append(f"    {text}")
    reason = refusal.reason.rstrip()
    lines.append(f"Cause: {reason}" if reason.endswith((".", "?")) else f"Cause: {reason}.")
    lines.append(f"To {'export' if is_exported else 'fuse'} it, {refusal.advice}.")
    return "\n".join(lines)


def report(place: Place, refusal: Refusal) -> None:
    """A warning is given once for each loop and cause."""
    place = visible_place(place)
    current.time_loops += 1
    if current.observer is not None:
        current.observer.fell_back(place, refusal)
    elif current.options.strict and not refusal.only_warns and not _is_behind_detour():
        raise CaptureError(describe(place, refusal))
    elif is_exporting():
        outcome = "The loop is unrolled, so the exported program has only the example's length."
        warnings.warn_explicit(
            f"{describe(place, refusal)}\n{outcome}", FallbackWarning, *place.line
        )
    elif (place, refusal.cause) not in _warned:
        outcome = "The loop runs in ordinary PyTorch: same results, no speed-up."
        message = f"{describe(place, refusal)}\n{outcome}"
        warnings.warn_explicit(message, FallbackWarning, *place.line)
        _warned.add((place, refusal.cause))


def report_rebuilds(place: Place, cause: str, advice: str) -> None:
    """Even with `strict=True` this is a warning, since the loop does fuse."""
    place = visible_place(place)
    message = (
        f"{place.describe()} needs new kernels again and again.\n"
        f"Cause: {cause}.\n"
        f"To avoid the builds, {advice}."
    )
    warnings.warn_explicit(message, FallbackWarning, *place.line)


def report_slowness(place: Place, times: str) -> None:
    """Once for each loop. Even with `strict=True` this is a warning, since the loop does fuse."""
    place = visible_place(place)
    if (place, "slow") not in _warned:
        _warned.add((place, "slow"))
        message = (
            f"{place.describe()} is slower fused on this GPU.\n"
            f"{times}.\n"
            "It stays fused. To have PyTorch run it, leave it uncompiled."
        )
        warnings.warn_explicit(message, FallbackWarning, *place.line)
