"""Kernels run on PyTorch's threads, since a second pool would fight it for the cores."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

from loopfuse import _core

_OMP_PAUSE_SOFT = 1


def lend_torch_threads() -> None:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    _core.set_parallel_for(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0)
    # A forked child would wait for ever for OpenMP's threads, which it does not inherit. Ended
    # before the fork, they start again in each process that needs them.
    if end_threads := getattr(library, "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(end_threads, _OMP_PAUSE_SOFT))
