"""`python -m loopfuse`: checks the installation, manages the kernel cache, and helps CMake."""

import argparse
import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import loopfuse
from loopfuse import _core

CMAKE_DIR = Path(__file__).resolve().parent / "cpp" / "lib" / "cmake" / "loopfuse"
COMPILER_SECONDS = 30
# A kernel named by its hash, or one that a killed process was still writing aside.
ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(so|cubin)(\.[0-9A-Za-z]{6})?")


class Problem(Exception):
    """What is wrong, and its remedy."""


def cache_folder() -> Path:
    folder = _core.cache_folder()
    if not folder.is_absolute():
        raise Problem("there is no home folder to keep kernels in. Set LOOPFUSE_CACHE to a folder.")
    if folder.exists() and not folder.is_dir():
        raise Problem(f"{folder} is not a folder. Set LOOPFUSE_CACHE to one.")
    return folder


def cache_entries(folder: Path) -> dict[Path, int]:
    """The size of each file that loopfuse wrote. The folder may hold the user's files too."""
    sizes = {}
    for path in folder.iterdir() if folder.exists() else []:
        if ENTRY_NAME.fullmatch(path.name):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue  # another process trimmed the cache
            if stat.S_ISREG(status.st_mode):
                sizes[path] = status.st_size
    return sizes


def run_cache(clear: bool) -> None:
    folder = cache_folder()
    entries = cache_entries(folder)
    size = f"{sum(entries.values()) / 2**20:.2f} MiB"
    if not clear:
        print(f"folder:  {folder}\nentries: {len(entries)}\nsize:    {size}")
        return
    for path in entries:
        path.unlink(missing_ok=True)
    print(f"removed {len(entries)} entries ({size}) from {folder}")


def check_torch() -> str:
    if torch.__version__ < (2, 10):  # type: ignore[operator]
        raise Problem(f"{torch.__version__} is too old. Run `pip install 'torch>=2.10'`.")
    return f"{torch.__version__}, {torch.get_num_threads()} threads"


def check_compiler() -> str:
    command, remedy = _core.compiler_command(), "Install another, or set CXX to one."

    def ask(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [*command, *arguments], capture_output=True, timeout=COMPILER_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise Problem(f"{' '.join(command)} does not answer. {remedy}") from None

    version = ask("--version")
    if version.returncode != 0:
        raise Problem(f"{' '.join(command)} does not run. {remedy}")
    return f"{command[0]}, {version.stdout.decode(errors='replace').partition(os.linesep)[0]}"


def check_cache() -> str:
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _core.is_trusted(folder):
        raise Problem(
            f"others can write to {folder}, so it is not used and every process compiles again. "
            "Run `chmod 700` on it (755 to let others read), or set LOOPFUSE_CACHE to a folder "
            "of your own."
        )
    entries = len(cache_entries(folder))
    if os.access(folder, os.W_OK):
        return f"{folder}, {entries} entries"
    if not entries:
        raise Problem(
            f"{folder} cannot be written, so every process compiles again. "
            "Set LOOPFUSE_CACHE to a folder of your own."
        )
    return f"{folder}, {entries} entries, read-only"


def check_instruction_set() -> str:
    limit = os.environ.get("ATEN_CPU_CAPABILITY")
    return _core.target_name() + (f" (ATEN_CPU_CAPABILITY={limit} is a limit)" if limit else "")


def tiny_loop(xs: Tensor, weight: Tensor) -> Tensor:
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ weight)
    return h


def check_fusion() -> str:
    xs = torch.randn(40, 3, 8, dtype=torch.float64)
    weight = (torch.randn(8, 8, dtype=torch.float64) / 8).requires_grad_()
    before = loopfuse.stats().fused_steps
    results = []
    for run in (loopfuse.compile(tiny_loop, strict=True), tiny_loop):
        h = run(xs, weight)
        results.append((h, *torch.autograd.grad(h.sum(), weight)))
    if loopfuse.stats().fused_steps == before:
        raise Problem("no step was fused. Unset LOOPFUSE_DISABLE.")
    for fused, eager in zip(*results, strict=True):
        if not torch.allclose(fused, eager, rtol=1e-10, atol=1e-10):
            raise Problem("the fused loop disagrees with PyTorch. Try another CXX, and report it.")
    return "a small loop and its gradient agree with PyTorch"


CHECKS: dict[str, Callable[[], str]] = {
    "torch": check_torch,
    "compiler": check_compiler,
    "cache": check_cache,
    "instruction set": check_instruction_set,
    "fusion": check_fusion,
}


def run_doctor() -> None:
    failed = []
    for name, check in CHECKS.items():
        try:
            print(f"ok      {name}: {check()}")
        except (Problem, OSError, _core.BuildError, loopfuse.CaptureError) as error:
            print(f"FAILED  {name}: {error}")
            failed.append(name)
    if failed:
        raise Problem(f"these checks failed: {', '.join(failed)}")


def run_cmake_dir() -> None:
    if not (CMAKE_DIR / "loopfuseConfig.cmake").exists():
        raise Problem(
            f"{CMAKE_DIR} is missing. Reinstall loopfuse, or in a clone run `make build`."
        )
    print(CMAKE_DIR)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loopfuse")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check that loops can be fused on this machine")
    cache = commands.add_parser("cache", help="show the kernel cache, or clear it")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove loopfuse's entries")
    commands.add_parser("cmake-dir", help="print the folder for find_package(loopfuse)")
    arguments = parser.parse_args()
    try:
        if arguments.command == "doctor":
            run_doctor()
        elif arguments.command == "cache":
            run_cache(clear=arguments.action == "clear")
        else:
            run_cmake_dir()
    except (Problem, OSError) as error:
        sys.exit(f"loopfuse: {error}")


if __name__ == "__main__":
    main()
