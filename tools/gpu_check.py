"""Builds loopfuse, runs its CUDA tests on a real GPU, and prints the benchmark beside cuDNN.

It installs nothing, so it works offline. This Python needs PyTorch's CUDA build, nanobind and
pytest, and CMake must be beside it or on the PATH.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
TESTS = ["tests/cuda/test_cuda.py", "tests/cuda/test_ode_cuda.py", "tests/cuda/cuda_tensors.py"]


def run(*command: str | Path) -> int:
    variables = {"PYTHONPATH": str(ROOT / "python"), "LOOPFUSE_TEST_GPU": "1"}
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=False).returncode


def build() -> int:
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    options = ["-DLOOPFUSE_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    return (
        run(cmake, "-S", ROOT, "-B", BUILD, *options)
        or run(cmake, "--build", BUILD, "--target", "_core", "--parallel", str(os.cpu_count()))
        or run(cmake, "--install", BUILD, "--component", "python", "--prefix", ROOT / "python")
    )


def main() -> int | str:
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} sees no GPU. Set PYTHON to one with a CUDA build."
    if failure := build():
        return failure
    tested = run(sys.executable, "-m", "pytest", *TESTS)
    return run(sys.executable, "bench/run.py", "cuda") or tested


if __name__ == "__main__":
    sys.exit(main())
