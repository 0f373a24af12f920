"""Kernels compute half-precision tensors in float32. These are the calls that must still round."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.protocol import Recorder
from loopfuse._plan.recording import HALVES, THROUGH_HALF

# Their answers turn on the last bit, or on an overflow.
_DECISIONS = {"eq", "ne", "lt", "le", "gt", "ge", "isinf", "isposinf", "isneginf", "nan_to_num"}


def has_autocast() -> bool:
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


def rewrite_of(recorder: Recorder, op: Any, arguments: dict[str, Any]) -> Callable[[], Any] | None:
    name = op._schema.name.removeprefix("aten::")
    if name == "_to_copy" and _rounds_on_purpose(recorder, arguments):
        return functools.partial(_rounded, recorder, arguments["self"], arguments["dtype"])
    if name in _DECISIONS and not (recorder.has_rounded or op._schema.is_mutable):
        dtype = torch.result_type(arguments["self"], arguments.get("other", arguments["self"]))
        if dtype in HALVES:
            return functools.partial(_decide, recorder, op, arguments, dtype)
    return None


def _rounds_on_purpose(recorder: Recorder, arguments: dict[str, Any]) -> bool:
    """The user may cast to a half type for the rounding itself."""
    source, dtype = arguments["self"], arguments["dtype"]
    stays = arguments["device"] in (None, source.device) and not source.is_complex()
    return dtype in HALVES and dtype != source.dtype and stays and not recorder.has_autocast


def _through_half(source: Tensor, half: str, dtype: torch.dtype) -> Tensor:
    return source.to(getattr(torch, half)).to(dtype, copy=True)


def _rounded(recorder: Recorder, source: Any, dtype: torch.dtype) -> Any:
    if not isinstance(source, Tensor):
        with recorder.outside_the_step():
            return torch.tensor(source, dtype=torch.float64).to(dtype).item()
    half = str(dtype).removeprefix("torch.")
    return recorder.record_function(
        THROUGH_HALF, _through_half, source=source, half=half, dtype=dtype
    )


def _decide(recorder: Recorder, op: Any, arguments: dict[str, Any], dtype: torch.dtype) -> Any:
    largest = torch.finfo(dtype).max
    defaults = {"posinf": largest, "neginf": -largest}
    given = [defaults.get(name) if value is None else value for name, value in arguments.items()]
    rounded = [None if value is None else _rounded(recorder, value, dtype) for value in given]
    with recorder.setting(has_rounded=True):
        return op(*rounded)
