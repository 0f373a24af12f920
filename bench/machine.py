"""What the processor is, and what it can do at best."""

import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe(threads: int) -> str:
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{processor()} ({vectors}), {threads} threads, float32, torch {torch.__version__}"


def keep_to_cores(count: int) -> None:
    """JAX has no thread setting: it uses every core that the process may run on."""
    if not hasattr(os, "sched_setaffinity"):
        return
    allowed = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    separate = list(cores.values())
    os.sched_setaffinity(0, (separate if len(separate) >= count else allowed)[:count])


@functools.cache
def fma_peak(threads: int) -> float:
    """Floating-point operations per second of a loop that only multiplies and adds."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        native += " -mno-avx512f"
    flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-pthread", *native.split()]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "fma_peak"
        source = Path(__file__).with_name("fma_peak.cpp")
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(threads)]))
