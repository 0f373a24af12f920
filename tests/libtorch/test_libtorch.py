"""loopfuse::scan, in each kind of build. The wheel's turn is in test_packaging.py."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch

import host_device
import loopfuse
import outside
from sections.libtorch import InCpp, build_models, gated_weights
from workloads import LSTM

FETCHING_PROJECT = f"""
cmake_minimum_required(VERSION 3.22)
project(fetching LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(loopfuse SOURCE_DIR "{outside.ROOT}")
FetchContent_MakeAvailable(loopfuse)
add_executable(conv_gru "{outside.EXAMPLE / "conv_gru.cpp"}")
target_link_libraries(conv_gru PRIVATE loopfuse::torch)
"""
GPU_FAULTS = {
    "no device": "could not start",
    "user captures": "a CUDA graph is being captured",
    "launch": "could not launch",
    "wrong products": "values differ",
    "wrong sums": "gradients differ",
}


def test_an_outside_project(tmp_path):
    outside.build(
        Path(__file__).parent,
        tmp_path,
        loopfuse_DIR=outside.cmake_dir(),
        CMAKE_PREFIX_PATH=outside.TORCH_PREFIX,
    )

    def run(name="", **variables):
        command = [tmp_path / "scan_tests", f"--test-case=*{name.replace('_', ' ')}*"]
        ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert not re.search(r"test cases: +0 ", ran.stdout), f"no test is named {name}"
        return ran

    result = run()
    assert result.returncode == 0, result.stdout + result.stderr

    # A strict scan says why it has no compiler. Turned off, it needs none.
    bare = {"CXX": "no-such-compiler", "LOOPFUSE_CACHE": str(tmp_path / "empty")}
    assert "set CXX" in run("reverse_and_low_memory", **bare).stdout
    assert run("reverse_and_low_memory", **bare, LOOPFUSE_DISABLE="1").returncode == 0

    if host_device.IS_POSSIBLE:
        with_device = host_device.environment(tmp_path)
        result = run("on_a_gpu", **with_device)
        assert result.returncode == 0, result.stdout + result.stderr
        for fault, warning in GPU_FAULTS.items():
            result = run("on_a_gpu", FAKE_CUDA_FAULT=fault, **with_device)
            assert result.returncode == 0, result.stdout + result.stderr
            assert warning in result.stdout


def test_the_manual_quotes_the_example():
    page = (outside.ROOT / "docs" / "cpp.md").read_text()
    sample = re.findall(r"^```cpp\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[0]
    assert textwrap.indent(sample, "  ") in (outside.EXAMPLE / "conv_gru.cpp").read_text()


@pytest.mark.large
def test_an_extension_beside_the_python_package(tmp_path):
    models = build_models(tmp_path, "-O0")

    def results(model, xs):
        outputs = model(xs)
        return outputs, torch.autograd.grad(outputs.sin().sum(), [xs, *model.parameters()])

    def check(model, oracle, xs):
        torch.testing.assert_close(results(model, xs), results(oracle, xs), rtol=1e-10, atol=1e-10)

    lstm = LSTM(6).double()
    xs = torch.randn(40, 3, 6, dtype=torch.float64, requires_grad=True)
    check(InCpp(models.lstm, lstm, fused=True), lstm, xs)
    check(loopfuse.compile(lstm, strict=True), lstm, xs)

    weights = gated_weights().double()
    xs = torch.randn(20, 4, 3, 5, 12, dtype=torch.float64, requires_grad=True)
    fused, plain = (InCpp(models.gated_cell, weights, fused) for fused in (True, False))
    check(fused, plain, xs)


def test_fetch_content_defines_the_target(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(FETCHING_PROJECT)
    outside.configure(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=outside.TORCH_PREFIX)
    assert "libtorch/adapter.cpp" in (tmp_path / "build" / "build.ninja").read_text()


@pytest.mark.from_source
def test_fetch_content(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(FETCHING_PROJECT)
    outside.build(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=outside.TORCH_PREFIX)
    outside.check_example_learns(tmp_path / "build" / "conv_gru")


@pytest.mark.from_source
def test_cmake_install(tmp_path):
    outside.build(outside.ROOT, tmp_path / "core")
    outside.cmake("--install", tmp_path / "core", "--prefix", tmp_path / "prefix")
    moved = (tmp_path / "prefix").rename(tmp_path / "moved prefix")
    prefixes = f"{moved};{outside.TORCH_PREFIX}"
    outside.build(outside.EXAMPLE, tmp_path / "build", CMAKE_PREFIX_PATH=prefixes)
    outside.check_example_learns(tmp_path / "build" / "conv_gru")
