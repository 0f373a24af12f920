"""Finds NVIDIA's libraries, and lends the core PyTorch's stream, cuBLAS handle and allocator.

Nothing is loaded until a loop meets a tensor on a GPU.
"""

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core

# A symbol is also looked for in a library's dependencies, so this one leads to the very cuBLAS that
# PyTorch's handles come from, whatever other copies the process has loaded.
_TORCH_CUDA = "libtorch_cuda.so"


@dataclass
class Queue:
    """Where one run puts its work."""

    device: torch.device
    stream: int
    cublas: int
    chunk_bytes: int | None = None  # None leaves it to GpuQueue in src/runtime/resources.h
    # PyTorch reuses memory only on the stream that it came from, so this may be dropped as soon as
    # the work is queued.
    memory: list[Tensor] = field(default_factory=list)

    def allocate(self, size: int) -> Tensor:
        self.memory.append(torch.empty(size, dtype=torch.uint8, device=self.device))
        return self.memory[-1]


def find_library(name: str) -> str:
    """That of NVIDIA's wheel, or else the system's, for PyTorch's major version of CUDA."""
    major = torch.version.cuda.partition(".")[0] if torch.version.cuda else "*"
    versioned = f"lib{name}.so.{major}"
    for folder in sys.path:
        for path in sorted(Path(folder).glob(f"nvidia/*/lib/{versioned}"), reverse=True):
            return str(path)
    return versioned.removesuffix(".*")


def load_nvrtc() -> _core.Nvrtc:
    path = Path(find_library("nvrtc"))
    if path.is_absolute():
        # NVRTC opens this one by name, and a wheel's folder is not on the search path.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            with contextlib.suppress(OSError):  # NVRTC will say that it is missing
                ctypes.CDLL(str(builtins))
    return _core.Nvrtc(str(path))


class Gpu:
    """Raises `_core.BuildError` if a library is missing."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip is not None:
            raise _core.BuildError("loopfuse has no back end for AMD's GPUs")
        self.device = device
        self.backend = _core.GpuBackend("libcuda.so.1", _TORCH_CUDA, load_nvrtc(), device.index)

    def queue(self) -> Queue:
        """PyTorch's handle is this thread's, on the current stream, with its TF32 setting."""
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream().cuda_stream
            return Queue(self.device, stream, torch.cuda.current_blas_handle())

    def race(self, first: Callable[[], Any], second: Callable[[Any], Any]) -> tuple[float, float]:
        """The seconds that each takes. The second is given the result of the first."""

        def now() -> float:
            torch.cuda.current_stream(self.device).synchronize()
            return time.perf_counter()

        start = now()
        result = first()
        middle = now()
        second(result)
        return middle - start, now() - middle


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def open_gpu(device: torch.device) -> Gpu:
    return Gpu(device)


def gpu_of(device: torch.device) -> Gpu | None:
    return open_gpu(device) if is_gpu(device) else None


def backend_of(device: torch.device) -> _core.Backend:
    return open_gpu(device).backend if is_gpu(device) else _core.cpu_backend()
