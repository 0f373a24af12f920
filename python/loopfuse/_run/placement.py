"""A step on a GPU may also use numbers and small tensors on the CPU. All of it runs on the GPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._plan.recording import CPU, HALVES, Recording
from loopfuse._plan.transforms import is_transformed, unwrapped
from loopfuse._reports import while_capturing
from loopfuse._run import gpu


def device_for(recording: Recording, tensors: Iterable[int]) -> torch.device:
    devices = {recording.tensors[tensor].device for tensor in tensors}
    gpus = set(filter(gpu.is_gpu, devices))
    if len(gpus) > 1:
        raise Refusal("the step uses more than one GPU", "move its tensors to one GPU")
    return gpus.pop() if gpus else CPU


def _with_values(recording: Recording, change: Callable[[str, Any], Any]) -> Recording:
    """`change` sees the name and value of each argument, and of each tensor's dtype and device."""
    tensors = [
        replace(info, dtype=change("dtype", info.dtype), device=change("device", info.device))
        for info in recording.tensors
    ]
    calls = [
        replace(call, arguments={name: change(name, x) for name, x in call.arguments.items()})
        for call in recording.calls
    ]
    return Recording(tensors, calls)


def moved_to(device: torch.device, recording: Recording) -> Recording:
    """The step as it would have been recorded with nothing on the CPU."""

    def moved(name: str, value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == "cpu" else value

    return recording if device == CPU else _with_values(recording, moved)


def _widened(name: str, value: Any) -> Any:
    if name == "half_to_float":  # of softmax, which refuses it for float32
        return False
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def without_halves(recording: Recording) -> Recording:
    """A kernel computes a step of halves in float32, and only its results are rounded."""
    has_halves = any(info.dtype in HALVES for info in recording.tensors)
    return _with_values(recording, _widened) if has_halves else recording


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. A copy from the CPU does not wait for the work that is queued."""
    if tensor.device == device:
        return tensor
    if gpu.is_capturing():
        raise while_capturing("the step needs numbers from the CPU that change at each step")
    # Pinned memory would be read later, when the user may have refilled it.
    is_read_at_once = tensor.is_cpu and not unwrapped(tensor).is_pinned()
    return tensor.to(device, non_blocking=is_read_at_once)


def index_on(device: torch.device, positions: Sequence[int]) -> Tensor:
    return sent(torch.tensor(positions, dtype=torch.int64, device=CPU), device)


def rows_at(tensor: Tensor, positions: Sequence[int]) -> Tensor:
    """A copy of some entries along the first axis."""
    if positions and gpu.is_capturing():  # then no index can be sent
        rows = tensor.unbind()
        return torch.stack([rows[position] for position in positions])
    index = index_on(tensor.device, positions)
    # Each has the backward that adds repeated positions in a fixed order on that device.
    return tensor.index_select(0, index) if tensor.is_cpu else tensor[index]


def converted(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.dtype is dtype and tensor.device == device:
        return tensor.resolve_conj() if dtype.is_complex else tensor
    is_number = tensor.is_cpu and device != CPU and tensor.dim() == 0
    if is_number and not (tensor.requires_grad or is_transformed()):
        # A copy could not be part of the user's CUDA graph.
        return torch.full((), tensor.item(), dtype=dtype, device=device)
    return sent(tensor, device).to(dtype).resolve_conj()
