"""What only a fake driver can show: how many calls a run makes, and what follows when one fails."""

import pytest
import torch

import host_device
import loopfuse
import workloads as w
from cuda_models import Lookup
from emulation import GuardedQueue
from loopfuse import _core
from oracle import assert_same, outcome, randn

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.usefixtures("emulator")


def test_launches_and_builds_do_not_grow_with_length_or_batch(emulator):
    model = loopfuse.compile(w.LSTM(21).double(), strict=True)
    outcome(model, [randn(5, 2, 21)])
    compiles, waits, counts = loopfuse.stats().compiles, emulator.count("waits"), set()
    for shape in [(5, 2, 21), (40, 2, 21), (9, 6, 21)]:
        outcome(model, [randn(*shape)])  # the first run is checked
        before = emulator.count("submissions")
        outcome(model, [randn(*shape)])
        counts.add(emulator.count("submissions") - before)
    assert len(counts) == 1
    assert (loopfuse.stats().compiles, emulator.count("waits")) == (compiles, waits)


def counts_in_a_long_run(emulator, *names):
    model, xs = loopfuse.compile(w.LSTM(230).double(), strict=True), randn(70, 1, 230, grad=False)
    with torch.no_grad():
        model(xs)  # the first run is checked
        before = [emulator.count(name) for name in names]
        model(xs)
    return [emulator.count(name) - count for name, count in zip(names, before, strict=True)]


def test_graphs_replace_launches_and_follow_the_tf32_setting(emulator):
    emulator.fake.cublasSetMathMode(emulator.cublas, 3)
    try:
        counts = counts_in_a_long_run(emulator, "replays", "submissions", "exact products")
    finally:
        emulator.fake.cublasSetMathMode(emulator.cublas, 0)
    replays, submissions, exact_products = counts
    assert (replays, exact_products) == (2, 0)
    assert submissions < 70
    assert emulator.count("graphs made") == emulator.count("graphs destroyed")


@pytest.mark.parametrize(("fault", "expected"), [("", 2), ("no room", 0)])
def test_a_grid_cooperates_only_if_it_fits(emulator, monkeypatch, fault, expected):
    monkeypatch.setenv("FAKE_CUDA_FAULT", fault)
    model, xs = w.LSTM(183).double(), randn(5, 1, 183)
    before = emulator.count("cooperative launches")
    with torch.no_grad():
        assert_same(loopfuse.compile(model, strict=True)(xs), model(xs))
    assert emulator.count("cooperative launches") - before == expected  # the check, and the run


def test_no_graph_is_launched_inside_the_users_own(emulator, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_FAULT", "user captures")
    replays, submissions = counts_in_a_long_run(emulator, "replays", "submissions")
    assert replays == 0
    assert submissions > 2 * 70


@pytest.mark.parametrize(
    ("fault", "width", "message"),
    [
        ("build", 5, "could not build a kernel"),
        ("no barriers", 7, "values differ"),  # so the emulator does expose races
        ("launch", 21, "could not launch a kernel"),
        ("wrong products", 21, "values differ"),
        ("wrong sums", 21, "gradients differ"),
    ],
)
def test_a_fault_gives_a_warning_and_eager_results(monkeypatch, fault, width, message):
    """Modules stay loaded, so a fault in building needs a width that no other test has."""
    monkeypatch.setenv("FAKE_CUDA_FAULT", fault)
    model, xs = w.LSTM(width).double(), randn(13, 3, width)
    with pytest.warns(loopfuse.FallbackWarning, match=message):
        assert_same(outcome(loopfuse.compile(model), [xs]), outcome(model, [xs]))


def test_missing_libraries_and_devices_are_build_errors(emulator, monkeypatch, tmp_path):
    library = emulator.library
    nvrtc = _core.Nvrtc(library)
    with pytest.raises(_core.BuildError, match="did not load"):
        _core.GpuBackend(str(tmp_path / "libcuda.so.1"), library, nvrtc, 0)
    with pytest.raises(_core.BuildError, match="find the device"):
        _core.GpuBackend(library, library, nvrtc, 1)
    monkeypatch.setenv("FAKE_CUDA_FAULT", "no device")
    with pytest.raises(_core.BuildError, match="could not start"):
        _core.GpuBackend(library, library, nvrtc, 0)


@pytest.mark.skipif(not host_device.IS_POSSIBLE, reason="it needs PyTorch's CPU build")
def test_tensors_on_a_cuda_device(tmp_path):
    host_device.run_tests("cuda_tensors.py", tmp_path)


def test_out_of_memory_is_pytorchs_error(monkeypatch):
    def refuse(self, size):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model, xs = loopfuse.compile(w.LSTM(21).double(), strict=True), randn(6, 3, 21)
    loss = model(xs).sum()
    monkeypatch.setattr(GuardedQueue, "allocate", refuse)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()


def test_an_index_out_of_range_raises(emulator):
    model, tokens = loopfuse.compile(Lookup().double(), strict=True), torch.randint(3, (9, 5))
    tokens[7, 2] = 3
    waits = emulator.count("waits")
    with pytest.raises(IndexError):
        model(tokens)
    assert emulator.count("waits") > waits + 1  # the check, then the run
