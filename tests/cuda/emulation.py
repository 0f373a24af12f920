"""Stands in for a GPU: CPU tensors go through the real CUDA launch code, to the fake libraries."""

import ctypes
import os
import subprocess
from pathlib import Path

import torch

from loopfuse import _core
from loopfuse._plan.recording import CPU
from loopfuse._run import gpu
from toolkit import include_flags

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
TF32_MATH = 3


def build_library(folder):
    library = folder / "libemulator.so"
    paths = {"EMULATOR": library, "COMPILER": COMPILER, "SHIM": HERE / "shim.h"}
    unit = folder / "emulator.cpp"  # one unit, so that the headers are read once
    sources = [HERE / "threads.cpp", *sorted(HERE.glob("fake_*.cpp"))]
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    command = [COMPILER, "-std=c++20", "-O1", "-fPIC", "-shared", *include_flags()]
    command += [f'-D{name}="{path}"' for name, path in paths.items()]
    subprocess.run([*command, unit, "-o", library, "-ldl"], check=True)
    return str(library)


class GuardedQueue(gpu.Queue):
    """Fresh memory holds NaN, and the bytes after it must not be written."""

    GUARD = 256

    def allocate(self, size):
        return super().allocate(size + self.GUARD).fill_(0xFF)[:size]

    def is_intact(self):
        return all((memory[-self.GUARD :] == 0xFF).all() for memory in self.memory)


class EmulatedGpu:
    def __init__(self, library, device=CPU):
        self.library, self.device = library, device
        self.backend = _core.GpuBackend(library, library, _core.Nvrtc(library), 0)
        self.fake = ctypes.CDLL(library)
        self.fake.fake_stream.restype = ctypes.c_void_p
        self.stream, self.cublas = self.fake.fake_stream(), ctypes.c_void_p()
        self.fake.cublasCreate_v2(ctypes.byref(self.cublas))
        self.fake.cublasSetStream_v2(self.cublas, ctypes.c_void_p(self.stream))
        self.queues = []
        self.seconds = 1.0, 2.0  # that a race gives for the kernel and for PyTorch

    def race(self, first, second):
        return self.seconds

    def queue(self):
        """As PyTorch does, it gives the handle the current precision."""
        is_rough = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.fake.cublasSetMathMode(self.cublas, TF32_MATH if is_rough else 0)
        self.queues.append(GuardedQueue(self.device, self.stream, self.cublas.value))
        return self.queues[-1]

    def count(self, name):
        return self.fake.fake_count(name.encode())
