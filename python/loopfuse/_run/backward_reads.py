"""A custom backward is recorded with the Python values that it would read as the loop runs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from loopfuse._errors import Place
from loopfuse._plan.places import get_place
from loopfuse._run.edits import EditMark


def check_for_backward(
    reads: Sequence[tuple[int, Any]], values: list[Any], place: Place
) -> Callable[[], None] | None:
    """What raises if one of them has changed by the time that backward runs."""
    if not reads:
        return None
    found = [(values[read], key, get_place(values[read], key)) for read, key in reads]
    marks = [EditMark(value) if isinstance(value, Tensor) else None for _, _, value in found]

    def check() -> None:
        for (holder, key, value), mark in zip(found, marks, strict=True):
            now = get_place(holder, key)
            is_equal = mark is None and type(now) is type(value) and now == value
            if (now is not value and not is_equal) or (mark is not None and mark.was_edited()):
                raise RuntimeError(
                    f"the backward of a custom autograd.Function reads `{key}`, which has changed "
                    f"since loopfuse ran the loop in {place.function}. Set it before the forward "
                    "pass, or keep it on `ctx`."
                )

    return check
