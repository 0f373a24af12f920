"""NVIDIA's own compilers and headers accept what loopfuse generates and declares."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loopfuse
import op_cases
from emulation import COMPILER
from loopfuse import _core
from loopfuse._run.gpu import find_library, load_nvrtc
from suite import WORKLOADS
from toolkit import NVCC, include_flags

ROOT = Path(__file__).parents[2]
MOST_TERMS = 1024  # that one thread takes in turn
MOST_BLOCK_ELEMENTS = 1 << 14  # of a task that one block runs alone
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")


def sources(model, *args):
    (loop,) = loopfuse.explain(model, *args, target="cuda").loops
    return loop.source, loop.backward_source


def workload_sources(name):
    """At the benchmark's widths, which choose the schedule. The length does not."""
    model, inputs = WORKLOADS[name].model(), WORKLOADS[name].inputs()
    is_batch_first = name in ("char_elman", "convlstm")
    return sources(model, inputs[:, :8] if is_batch_first else inputs[:48])


def spilled_bytes(source, folder):
    """By kernel."""
    (folder / "loop.cu").write_text(source)
    command = [NVCC, "-std=c++20", "--fmad=false", "-cubin", "-arch=sm_90", "-Xptxas=-v", "loop.cu"]
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    found = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log)
    return {kernel: int(count) for kernel, count in found}


@needs_nvcc
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_build_and_fill_the_gpu(name, tmp_path):
    for source in workload_sources(name):
        assert "atomicAdd" not in source
        spills = spilled_bytes(source, tmp_path)
        assert [count for kernel, count in spills.items() if kernel.startswith("steps_")] == [0]
        tasks = re.findall(r"//   (\w+): (\d+) threads of (\d+) terms", source)
        assert tasks
        for task, threads, terms in tasks:
            assert int(terms) <= MOST_TERMS, task
            if task.startswith("step_") and "steps_in_block(" in source:
                assert int(threads) <= MOST_BLOCK_ELEMENTS, task


@needs_nvcc
@pytest.mark.parametrize("architecture", [75, pytest.param(80, marks=pytest.mark.large), 90])
@pytest.mark.parametrize("name", ["morris_lecar", "lstm_stream", "lstm_large"])
def test_nvrtc_builds_each_kind_of_recurrence(name, architecture):
    forward, _ = workload_sources(name)
    assert load_nvrtc().image(forward, architecture).startswith(b"\x7fELF")


@needs_nvcc
def test_gpus_that_nvrtc_does_not_know():
    nvrtc, source = load_nvrtc(), "__global__ void empty() {}"
    assert nvrtc.image(source, 99) == nvrtc.image(source, 90)
    assert b".target sm_" in nvrtc.image(source, 990)  # PTX, which the driver finishes
    with pytest.raises(_core.BuildError, match="this GPU is sm_61, and the oldest"):
        nvrtc.image(source, 61)


def test_nvrtc_is_of_pytorchs_major_version(monkeypatch, tmp_path):
    for major in (12, 13, 14):
        (tmp_path / f"nvidia/cu{major}/lib").mkdir(parents=True)
        (tmp_path / f"nvidia/cu{major}/lib/libnvrtc.so.{major}").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert find_library("nvrtc") == str(tmp_path / "nvidia/cu13/lib/libnvrtc.so.13")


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
@pytest.mark.one_in(4)
def test_the_rest_of_the_vocabulary_builds(function):
    forward, _ = sources(lambda: op_cases.values_and_gradients(op_cases.fused_scan, function))
    assert load_nvrtc().image(forward, 90).startswith(b"\x7fELF")


@needs_nvcc
def test_integers_wrap_around():
    """A compiler that takes overflow for impossible would never look at the product's sign."""

    def congruential(xs, h, seed):
        for x in xs:
            h = torch.tanh(h + x * (seed.abs() * 1103515245123 + 12345 < 0))
            seed = seed + 1
        return h

    forward, _ = sources(
        congruential, torch.randn(64, 4, 8), torch.randn(4, 8), torch.randint(99, (4, 8))
    )
    assert b"1103515245123" in load_nvrtc().image(forward, 990)  # PTX


@needs_nvcc
def test_declarations_agree_with_nvidias_headers():
    command = [COMPILER, "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'src'}", *include_flags()]
    subprocess.run([*command, ROOT / "tests/cuda/declarations.cpp"], check=True)


@needs_nvcc
def test_a_cubin_is_cached_and_rebuilt_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path))
    nvrtc, source = load_nvrtc(), "__global__ void empty() {}"
    cubin, compiles = nvrtc.image(source, 90), loopfuse.stats().compiles
    assert (nvrtc.image(source, 90), loopfuse.stats().compiles) == (cubin, compiles)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (nvrtc.image(source, 90), loopfuse.stats().compiles) == (cubin, compiles + 1)
    assert nvrtc.image(source, 80) != cubin
    with pytest.raises(_core.BuildError, match="missing_name"):
        nvrtc.image("__global__ void broken() { missing_name(); }", 90)


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists libraries only there")
@pytest.mark.skipif(torch.version.cuda is not None, reason="PyTorch loads them itself")
def test_importing_loads_no_cuda_library():
    script = "import loopfuse; import psutil; print(psutil.Process().memory_maps())"
    maps = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not any(name in maps.stdout for name in ("libcuda", "libnvrtc", "libcublas"))


@needs_nvcc
def test_a_deep_step_does_not_copy_its_arrays(tmp_path):
    cells = [torch.nn.LSTMCell(32, 32) for _ in range(6)]

    def deep(xs):
        states = [(xs[0], xs[0])] * len(cells)
        for x in xs:
            for layer, cell in enumerate(cells):
                states[layer] = cell(states[layer - 1][0] if layer else x, states[layer])
        return states

    forward, _ = sources(deep, torch.randn(12, 4, 32))
    assert spilled_bytes(forward, tmp_path)["steps_in_block"] == 0


def test_a_long_sort_is_not_left_to_one_block():
    def ranked(xs, h):
        for x in xs:
            h = (x + h).sort().values
        return h

    forward, _ = sources(ranked, torch.randn(64, 4, 4000), torch.randn(4, 4000))
    assert "steps_in_block(" not in forward
