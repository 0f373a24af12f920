"""Builds CMake projects as a user of loopfuse would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "libtorch"
TORCH_PREFIX = torch.utils.cmake_prefix_path


def tool(name):
    return shutil.which(name, path=Path(sys.executable).parent) or name


def cmake(*arguments):
    subprocess.run([tool("cmake"), *arguments], check=True)


def configure(source, folder, **variables):
    variables["CMAKE_MAKE_PROGRAM"] = tool("ninja")
    if shutil.which("ccache"):
        variables["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    settings = (f"-D{name}={value}" for name, value in variables.items())
    cmake("-S", source, "-B", folder, "-G", "Ninja", *settings)


def build(source, folder, **variables):
    configure(source, folder, **variables)
    cmake("--build", folder, "--parallel", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2"))


def cmake_dir(environment=None):
    command = [sys.executable, "-m", "loopfuse", "cmake-dir"]
    return subprocess.check_output(command, env=environment, text=True).strip()


def check_example_learns(program):
    printed = subprocess.check_output([program], text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 5, printed
