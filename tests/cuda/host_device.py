"""Runs tests that need `cuda` tensors, on the device of libtorch_device.cpp and the emulator.

That device changes PyTorch for good, so they get a process of their own, with this as a plugin.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from emulation import COMPILER, HERE, EmulatedGpu
from loopfuse._launch import gpu

TORCH = Path(torch.__file__).parent


def run_tests(file, emulator, folder):
    library = folder / "libdevice.so"
    command = [COMPILER, "-std=c++20", "-fPIC", "-shared", f"-I{TORCH / 'include'}"]
    libraries = [TORCH / "lib/libtorch_cpu.so", TORCH / "lib/libc10.so"]
    command += [HERE / "libtorch_device.cpp", *libraries, f"-Wl,-rpath,{TORCH / 'lib'}"]
    subprocess.run([*command, "-o", library], check=True)
    variables = {
        "LD_PRELOAD": str(library),
        "FAKE_CUDA_LIBRARY": emulator.library,
        "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
    }
    command = [sys.executable, "-m", "pytest", "-p", __name__, HERE / file]
    subprocess.run(command, env=os.environ | variables, check=True)


def pytest_configure():
    del os.environ["LD_PRELOAD"]  # the compiler need not load PyTorch
    emulated = EmulatedGpu(os.environ["FAKE_CUDA_LIBRARY"], torch.device("cuda", 0))
    gpu.open_gpu = lambda device: emulated
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
