"""A step on a GPU may also use numbers and small tensors on the CPU. All of it runs on the GPU."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._launch import gpu
from loopfuse._recording import CPU, Recording


def device_for(recording: Recording, tensors: Iterable[int]) -> torch.device:
    devices = (recording.tensors[tensor].device for tensor in tensors)
    return next(filter(gpu.is_gpu, devices), CPU)


def moved_to(device: torch.device, recording: Recording) -> Recording:
    """The step as it would have been recorded with nothing on the CPU."""
    if device == CPU:
        return recording

    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == "cpu" else value

    tensors = [replace(info, device=moved(info.device)) for info in recording.tensors]
    calls = [
        replace(call, arguments={name: moved(value) for name, value in call.arguments.items()})
        for call in recording.calls
    ]
    return Recording(tensors, calls)


def converted(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.dtype is dtype and tensor.device == device:
        return tensor
    if tensor.is_cpu and device != CPU and tensor.dim() == 0 and not tensor.requires_grad:
        # A copy would wait for the GPU, and could not be part of the user's CUDA graph.
        return torch.full((), tensor.item(), dtype=dtype, device=device)
    return tensor.to(device, dtype)
