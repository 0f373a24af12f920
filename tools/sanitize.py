"""Builds the core with sanitizers, and runs tests on it with the generated kernels sanitized too.

    python tools/sanitize.py [address] [thread]

Needs g++. The thread sanitizer cannot follow PyTorch's OpenMP threads, so it runs the C++ tests
alone, which lend the core plain threads.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
FLAGS = {
    "address": "-fsanitize=address,undefined -fno-sanitize-recover=all -g1",
    "thread": "-fsanitize=thread -g1",
}
PYTHON_TESTS = ["test_scan.py", "schedule", "fuzz", "ode/test_ode.py", "events/test_events.py"]


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


def build(kind: str) -> Path:
    folder = ROOT / "build" / f"sanitize-{kind}"
    options = {
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS_DEBUG": FLAGS[kind],
        "CMAKE_MAKE_PROGRAM": BIN / "ninja",
        "LOOPFUSE_PYTHON": "ON" if kind == "address" else "OFF",
        "LOOPFUSE_TESTS": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run(BIN / "cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *definitions)
    run(BIN / "cmake", "--build", folder)
    return folder


def stage_package(folder: Path) -> Path:
    """A folder with the Python package and the sanitized extension."""
    stage = folder / "package"
    shutil.rmtree(stage, ignore_errors=True)
    ignored = shutil.ignore_patterns("*.so", "cpp")
    shutil.copytree(ROOT / "python" / "loopfuse", stage / "loopfuse", ignore=ignored)
    run(BIN / "cmake", "--install", folder, "--component", "python", "--prefix", stage)
    return stage


def library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def check(kind: str, cache: str) -> None:
    folder = build(kind)
    kernels = {"CXX": f"env -u LD_PRELOAD g++ {FLAGS[kind]}", "LOOPFUSE_CACHE": cache}
    kernels["LOOPFUSE_TEST_CACHE"] = cache
    run(folder / "tests" / "loopfuse_tests", **kernels)
    if kind != "address":
        return
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    pytest = [sys.executable, "-m", "pytest", "--capture=sys"]
    run(
        *pytest,
        *(f"tests/{name}" for name in PYTHON_TESTS),
        **kernels,
        PYTHONPATH=str(stage_package(folder)),
        # Python is not built with the sanitizer, which must also find C++'s `throw` at start-up.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="kind", help="address or thread; default both")
    kinds = parser.parse_args().kinds or list(FLAGS)
    if not set(kinds) <= set(FLAGS):
        parser.error(f"the kinds are {', '.join(FLAGS)}")
    with tempfile.TemporaryDirectory() as cache:
        for kind in kinds:
            check(kind, cache)
