"""Runs tests that need `cuda` tensors, on the device of libtorch_device.cpp and the emulator.

That device changes PyTorch for good, so they get a process of their own, with this as a plugin.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from emulation import COMPILER, HERE, EmulatedGpu, build_library
from loopfuse._run import gpu
from toolkit import NVCC

TORCH = Path(torch.__file__).parent
IS_POSSIBLE = NVCC is not None and torch.version.cuda is None


def environment(folder):
    """Variables under which a program that uses libtorch finds the device, and the emulator."""
    emulator = build_library(folder)
    for name in ("libcuda.so.1", "libtorch_cuda.so", "libcaffe2_nvrtc.so"):
        (folder / name).symlink_to(emulator)
    source, unit = HERE / "libtorch_device.cpp", folder / "device.o"
    command = [COMPILER, "-std=c++20", "-fPIC", "-c", f"-I{TORCH / 'include'}", source, "-o", unit]
    subprocess.run(["ccache", *command] if shutil.which("ccache") else command, check=True)
    libraries = [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run([COMPILER, "-shared", unit, *libraries, "-o", folder / "device.so"], check=True)
    return {
        "LD_PRELOAD": str(folder / "device.so"),
        "LD_LIBRARY_PATH": str(folder),
        # An emulated kernel is tied to this emulator, so it must not outlive the folder.
        "LOOPFUSE_CACHE": str(folder / "cache"),
        "LOOPFUSE_TEST_CACHE": str(folder / "cache"),
    }


def run_tests(files, folder):
    variables = environment(folder) | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-p", __name__, *(HERE / file for file in files)]
    subprocess.run(command, env=os.environ | variables, check=True)


def pytest_configure():
    emulated = EmulatedGpu("libcuda.so.1", torch.device("cuda", 0))
    gpu.open_gpu = lambda device: emulated
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.default_generators = (torch.default_generator,)  # which its ops draw from
    torch.cuda.is_current_stream_capturing = lambda: False


def count(name):
    """One of the counters of libtorch_device.cpp."""
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name).value
