"""NVIDIA's own compilers and headers accept what loopfuse generates and declares."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loopfuse
import op_cases
from emulation import COMPILER
from loopfuse import _core
from loopfuse._run.gpu import load_nvrtc
from toolkit import NVCC, include_flags
from workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
ARCHITECTURES = (80, 90)
# Users run what NVRTC builds, so nvcc need not optimise. It reads the source once for both.
NVCC_FLAGS = ["-std=c++20", "-fatbin", "-arch=compute_80", "-code=sm_80,sm_90", "-Ofc=max"]
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")


def sources(model, *args):
    (loop,) = loopfuse.explain(model, *args, target="cuda").loops
    return loop.source, loop.backward_source


def workload_sources(name):
    """At the benchmark's widths, which choose the schedule. Length and batch do not."""
    inputs = WORKLOADS[name].inputs()
    return sources(WORKLOADS[name].model(), inputs[:8, :8])


@needs_nvcc
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_build(name, tmp_path):
    for source in workload_sources(name):
        assert source.count("atomicAdd(") == source.count("atomicAdd(arrivals, 1ULL)")
        for architecture in ARCHITECTURES:
            assert load_nvrtc().cubin(source, architecture).startswith(b"\x7fELF")
        (tmp_path / "loop.cu").write_text(source)
        subprocess.run([NVCC, *NVCC_FLAGS, "loop.cu"], cwd=tmp_path, check=True)


@needs_nvcc
@pytest.mark.parametrize(
    "function",
    [
        op_cases.arithmetic,
        op_cases.integers_and_bools,
        op_cases.elementary_functions,
        op_cases.writing_by_index,
        op_cases.pooling,
        op_cases.solves,
        op_cases.factors,
        op_cases.ordering,
        op_cases.scattered_reductions,
        op_cases.with_host_calls,
        lambda h, w: (h.bfloat16().double(),),
    ],
)
def test_the_rest_of_the_vocabulary_builds(function):
    forward, _ = sources(lambda: op_cases.values_and_gradients(op_cases.fused_scan, function))
    assert load_nvrtc().cubin(forward, 90).startswith(b"\x7fELF")


@needs_nvcc
def test_declarations_agree_with_nvidias_headers():
    command = [COMPILER, "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'src'}", *include_flags()]
    subprocess.run([*command, ROOT / "tests/cuda/declarations.cpp"], check=True)


@needs_nvcc
def test_a_cubin_is_cached_and_rebuilt_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path))
    nvrtc, source = load_nvrtc(), "__global__ void empty() {}"
    cubin, compiles = nvrtc.cubin(source, 90), loopfuse.stats().compiles
    assert (nvrtc.cubin(source, 90), loopfuse.stats().compiles) == (cubin, compiles)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (nvrtc.cubin(source, 90), loopfuse.stats().compiles) == (cubin, compiles + 1)
    assert nvrtc.cubin(source, 80) != cubin
    with pytest.raises(_core.BuildError, match="missing_name"):
        nvrtc.cubin("__global__ void broken() { missing_name(); }", 90)


@pytest.mark.skipif(torch.version.cuda is not None, reason="PyTorch loads them itself")
def test_importing_loads_no_cuda_library():
    script = "import loopfuse; print(open('/proc/self/maps').read())"
    maps = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not any(name in maps.stdout for name in ("libcuda", "libnvrtc", "libcublas"))
