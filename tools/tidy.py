"""Runs clang-tidy on the given C++ files, as one translation unit per folder.

Nearly all of clang-tidy's time goes into the standard headers, so reading them once per folder is
several times faster. Where two files of a folder use the same private name, they cannot be joined,
and are checked one by one.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

ROOT = Path(__file__).resolve().parents[1]
ADAPTER = ROOT / "src" / "libtorch" / "adapter.cpp"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMMAND = [
    str(Path(sys.executable).with_name("clang-tidy")),
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
]
FLAGS = [
    "-std=c++20",
    "-w",
    f"-I{ROOT / 'src'}",
    f"-I{ROOT / 'include'}",
    f"-isystem{TORCH / 'include'}",
    f"-isystem{TORCH / 'include/torch/csrc/api/include'}",
    f"-isystem{nanobind.include_dir()}",
    f"-isystem{sysconfig.get_path('include')}",
    "-DLOOPFUSE_PRODUCT_KERNELS=baseline_products",
    "-DLOOPFUSE_VERIFY_PASSES",
]


def cuda_flags() -> list[str]:
    """For the fakes in tests/cuda, which need NVIDIA's headers. Empty without nvcc."""
    command = [sys.executable, str(ROOT / "tests/cuda/toolkit.py")]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return found and [*found, '-DEMULATOR=""', '-DCOMPILER=""', '-DSHIM=""']


def tidy(source: Path) -> str:
    """The findings, or nothing if the file is clean."""
    command = [*COMMAND, str(source), "--", *FLAGS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return (result.stdout or result.stderr) if result.returncode else ""


def tidy_together(sources: list[Path]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder) / "unit.cpp"
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        findings = tidy(unit)
    if "clang-diagnostic-error" in findings:
        return "".join(tidy(source) for source in sources)
    return findings


def group_of(source: Path) -> str:
    """libtorch's headers are slower still, so all that use them share one unit."""
    uses_libtorch = "libtorch" in str(source.relative_to(ROOT))
    return "libtorch" if uses_libtorch else str(source.parent)


def main(paths: list[str]) -> int:
    folders: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(Path(path).resolve() for path in paths if path.endswith(".cpp")):
        # adapter.cpp includes the rest of its folder.
        if path.parent != ADAPTER.parent or path == ADAPTER:
            folders[group_of(path)].append(path)
    FLAGS.extend(cuda := cuda_flags())
    if not cuda:
        folders.pop(str(ROOT / "tests/cuda"), None)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = "".join(pool.map(tidy_together, folders.values()))
    print(findings or f"clang-tidy: {len(folders)} folders are clean")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
