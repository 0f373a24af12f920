"""A GPU kernel computes a float16 or bfloat16 step in float32, and only its results are rounded."""

from dataclasses import replace
from typing import Any

import torch

from loopfuse._recording import HALVES, Call, Recording


def _widened(name: str, value: Any) -> Any:
    if name == "half_to_float":  # of softmax, which refuses it for float32
        return False
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def without_halves(recording: Recording, calls: list[Call]) -> tuple[Recording, list[Call]]:
    """The step as it would have been recorded in float32."""
    tensors = [replace(info, dtype=_widened("dtype", info.dtype)) for info in recording.tensors]
    widened = [
        replace(call, arguments={k: _widened(k, value) for k, value in call.arguments.items()})
        for call in calls
    ]
    return Recording(tensors, widened), widened
