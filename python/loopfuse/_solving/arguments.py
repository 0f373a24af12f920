"""Checks the arguments that all solvers have."""

import functools
import math
import operator
import warnings
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Line, Refusal

OWN_OPTIONS = ("strict", "per_sample")


def direction_of(t: Any, may_be_endless: bool = False) -> float:
    """1 if the times increase, -1 if they decrease."""
    if not isinstance(t, Tensor) or not t.is_floating_point():
        kind = t.dtype if isinstance(t, Tensor) else type(t).__name__
        raise TypeError(f"t must be a floating point tensor, not {kind}")
    if t.dim() != 1 or t.numel() == 0:
        raise ValueError(f"t must be one-dimensional and not empty, but has shape {tuple(t.shape)}")
    times = t.tolist()
    direction = -1.0 if len(times) > 1 and times[0] > times[1] else 1.0
    advances = list(map(operator.lt if direction > 0 else operator.gt, times, times[1:]))
    if not all(advances):
        last = advances.index(False)
        raise ValueError(
            f"t must be strictly increasing or decreasing, but t[{last}] = {times[last]:g} is "
            f"followed by {times[last + 1]:g}"
        )
    if not (math.isfinite(times[0]) and (may_be_endless or math.isfinite(times[-1]))):
        raise ValueError(f"t must be finite, but runs from {times[0]:g} to {times[-1]:g}")
    return direction


def fusable_states(states: list[Tensor], t: Tensor) -> list[Tensor]:
    """In one dtype, as in torchdiffeq, and each a tensor object of its own."""
    dtype = functools.reduce(torch.promote_types, (state.dtype for state in states))
    for kind in (dtype, t.dtype):
        if kind not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
            raise Refusal(f"{kind} is not fused", "use float32 or float64")
    if not all(tensor.is_cpu or tensor.is_cuda for tensor in (t, *states)):
        raise Refusal(
            "only tensors on the CPU or on a CUDA device are fused", "move y0 and t to one of those"
        )
    if any(state.numel() == 0 for state in states):
        raise Refusal("tensors with no elements are not fused", "leave the empty tensor out of y0")
    if len(states) == 1:
        return states
    if len({state.device for state in states}) > 1:
        raise Refusal("the tensors of y0 are on several devices", "move them to one device")
    return [state.to(dtype).view_as(state) for state in states]


def without_own(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in OWN_OPTIONS}


def warn_of_unused(
    method: str, options: Mapping[str, Any], used: Container[str], line: Line
) -> None:
    if unused := sorted(name for name in options if name not in used):
        warnings.warn_explicit(f"{method} ignores the options {unused}", UserWarning, *line)
