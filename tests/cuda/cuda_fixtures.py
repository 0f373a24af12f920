"""Tests that use `device` run on the emulator, or with LOOPFUSE_TEST_GPU=1 on a real GPU."""

import os
import warnings

import pytest
import torch

import loopfuse
from emulation import EmulatedGpu, build_library
from loopfuse._driver import history
from loopfuse._run import gpu
from toolkit import NVCC


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    if NVCC is None:
        pytest.skip("the fake driver needs the cuda.h that comes with nvcc")
    return EmulatedGpu(build_library(tmp_path_factory.mktemp("emulator")))


@pytest.fixture
def emulator(emulated, monkeypatch, tmp_path):
    # Plans are kept by loop, and to those of other tests the emulator's tensors look their own.
    monkeypatch.setattr(history, "_histories", {})
    monkeypatch.setattr(gpu, "is_gpu", lambda device: True)
    monkeypatch.setattr(gpu, "open_gpu", lambda device: emulated)
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path))
    emulated.queues = []
    yield emulated
    assert all(queue.is_intact() for queue in emulated.queues)


@pytest.fixture
def device(request):
    """The default device for the test."""
    with warnings.catch_warnings():
        # A backward that fails its check would still give the right answer, from PyTorch.
        warnings.simplefilter("error", loopfuse.FallbackWarning)
        if os.environ.get("LOOPFUSE_TEST_GPU") == "1":
            with torch.device("cuda") as chosen:
                yield chosen
        else:
            emulated = request.getfixturevalue("emulator")
            yield torch.device("cpu")
            assert emulated.queues, "nothing ran on the emulator"
