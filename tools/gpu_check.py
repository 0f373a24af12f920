"""Builds loopfuse, runs its CUDA tests on a real GPU, and prints the benchmark beside cuDNN.

It installs nothing, so it works offline, and needs no `make`. This Python needs PyTorch's CUDA
build, nanobind, pytest and pytest-xdist. CMake and Ninja must be beside it or on the PATH.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu"
TESTS = [
    "real_gpu",
    "test_cuda_schedules",
    "test_cuda",
    "test_ode_cuda",
    "cuda_tensors",
    "cuda_draws",
]
MOST_TEST_WORKERS = 12  # each takes about a gigabyte of the GPU


def run(*command: str | Path) -> int:
    variables = {
        "PYTHONPATH": str(ROOT / "python"),
        "PYTHONUNBUFFERED": "1",
        "LOOPFUSE_TEST_GPU": "1",
    }
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=False).returncode


def tool(name: str) -> str:
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name) or name


def build() -> int:
    options = [
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}",
        "-DLOOPFUSE_PYTHON=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    cmake = tool("cmake")
    return (
        run(cmake, "-S", ROOT, "-B", BUILD, *options)
        or run(cmake, "--build", BUILD, "--target", "_core")
        or run(cmake, "--install", BUILD, "--component", "python", "--prefix", ROOT / "python")
    )


def bench() -> int:
    return run(sys.executable, "bench/run.py", "cuda", "--rounds", "3")


def test() -> int:
    workers = min(os.cpu_count() or 1, MOST_TEST_WORKERS)
    files = [f"tests/cuda/{name}.py" for name in TESTS]
    return run(
        sys.executable, "-m", "pytest", "-n", str(workers), "-m", "one_in or not large", *files
    )


STAGES = {"build": build, "test": test, "bench": bench}


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of: {', '.join(STAGES)} (default: all)")
    stages = parser.parse_args().stages or list(STAGES)
    if unknown := [name for name in stages if name not in STAGES]:
        parser.error(f"no stage named {unknown[0]}; choose from {', '.join(STAGES)}")
    if stages != ["build"] and not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} sees no GPU. Set PYTHON to one with a CUDA build."
    if "build" in stages and (failure := build()):
        return failure
    # A failed test must not cost the benchmark.
    return max((abs(STAGES[name]()) for name in stages if name != "build"), default=0)


if __name__ == "__main__":
    sys.exit(main())
