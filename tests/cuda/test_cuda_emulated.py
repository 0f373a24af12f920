"""What only a fake driver can show: how many calls a run makes, and what follows when one fails."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import host_device
import loopfuse
import workloads as w
from cuda_models import Lookup
from emulation import GuardedQueue
from loopfuse import _core
from loopfuse._run import gpu
from loopfuse._run.first_run import Trial
from oracle import assert_same, fallbacks, fusing, outcome, randn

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


def counted(emulator, name, model, xs):
    """In a warm call and its backward."""
    fused = loopfuse.compile(model, strict=True)
    outcome(fused, [xs])
    before = emulator.count(name)
    assert_same(outcome(fused, [xs]), outcome(model, [xs]))
    return emulator.count(name) - before


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (w.CharElman(11, 21), lambda steps: (3, steps)),
        (w.ConvLSTM(2), lambda steps: (2, steps, 2, 5, 5)),
    ],
)
def test_batch_first_steps_take_no_call_of_cublas_each(emulator, model, shape):
    def draw(steps):
        return (
            torch.randint(11, shape(steps))
            if isinstance(model, w.CharElman)
            else randn(*shape(steps))
        )

    short, long = (counted(emulator, "products", model.double(), draw(steps)) for steps in (5, 11))
    assert 0 < short == long


def test_a_single_product_is_not_called_as_a_batch(emulator):
    model, xs = w.LSTM(21).double(), randn(6, 3, 21)
    assert counted(emulator, "products", model, xs) > 0
    assert counted(emulator, "batched products", model, xs) == 0


@pytest.mark.parametrize(("fault", "expected"), [("", 2), ("no room", 0)])
def test_a_crew_is_launched_only_if_it_fits(emulator, monkeypatch, fault, expected):
    monkeypatch.setenv("FAKE_CUDA_FAULT", fault)
    assert (
        counted(emulator, "cooperative launches", w.LSTM(211).double(), randn(3, 1, 211))
        == expected
    )


def test_many_rows_go_to_cublas(emulator):
    assert counted(emulator, "cooperative launches", w.LSTM(211).double(), randn(2, 150, 211)) == 0


@pytest.fixture
def capture(monkeypatch):
    """Gives a function after which all is as during the capture of the user's CUDA graph."""

    def begin():
        monkeypatch.setenv("FAKE_CUDA_FAULT", "user captures")
        monkeypatch.setattr(gpu, "is_capturing", lambda: True)

    return begin


def test_the_users_graph_can_hold_a_kernel(emulator, capture):
    model, xs = w.LSTM(21).double(), randn(6, 3, 21)
    fused = loopfuse.compile(model, strict=True)
    fused(xs)
    capture()
    before = emulator.count("submissions")
    assert_same(outcome(fused, [xs]), outcome(model, [xs]))
    assert emulator.count("submissions") > before


def test_a_check_of_indices_stays_out_of_the_users_graph(emulator, capture, monkeypatch):
    model, tokens = Lookup().double(), torch.randint(3, (40, 5))
    fused = loopfuse.compile(model)
    fused(tokens)
    capture()
    before = emulator.count("submissions")
    with pytest.warns(loopfuse.FallbackWarning, match="being captured, and checking"):
        assert_same(fused(tokens), model(tokens))
    assert emulator.count("submissions") == before

    monkeypatch.delenv("FAKE_CUDA_FAULT")
    with fusing():
        fused(tokens)


def test_no_step_is_recorded_into_the_users_graph(capture):
    model, xs = w.LSTM(21).double(), randn(40, 3, 21)
    capture()
    with pytest.warns(loopfuse.FallbackWarning, match="being captured, and the loop has not"):
        assert_same(loopfuse.compile(model)(xs), model(xs))


@pytest.mark.usefixtures("ends_without_tf32")
def test_the_check_of_a_kernel_uses_no_tf32(monkeypatch):
    torch.backends.cuda.matmul.allow_tf32 = True
    convolve = torch.ops.aten.convolution.default
    precisions, compare = [], Trial.compare

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is convolve:
                precisions.append(torch.backends.cudnn.conv.fp32_precision)
            return op(*args, **(kwargs or {}))

    def watched(trial, steps):
        with Watch():
            comparisons = compare(trial, steps)
        assert all(error <= 1e-6 * norm for error, norm, _, _ in comparisons)
        return comparisons

    monkeypatch.setattr(Trial, "compare", watched)
    torch.manual_seed(0)
    with torch.no_grad():
        loopfuse.compile(w.ConvLSTM(8), strict=True)(torch.randn(2, 5, 8, 8, 8))
        loopfuse.compile(w.LSTM(21), strict=True)(torch.randn(5, 3, 21))
    assert precisions
    assert "tf32" not in precisions
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("trains", [False, True])
def test_a_slower_kernel_warns_once_and_still_runs(emulator, monkeypatch, trains):
    monkeypatch.setattr(emulator, "seconds", (0.0025, 0.00125))
    model, xs = w.LSTM(21).double(), randn(9, 3, 21)
    fused = loopfuse.compile(model, strict=True)
    with torch.set_grad_enabled(trains), fallbacks() as messages, fusing(at_least=18):
        for _ in range(2):
            assert_same(outcome(fused, [xs]), outcome(model, [xs]))
    (message,) = messages
    assert "9 steps took 2.5 ms fused, and 1.25 ms in PyTorch" in message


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
@pytest.mark.large
def test_tensors_on_a_cuda_device(tmp_path):
    host_device.run_tests(["cuda_tensors.py", "cuda_draws.py", "cuda_waits.py"], tmp_path)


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


@pytest.mark.parametrize(
    ("step", "shape", "cause"),
    [
        (lambda x, h: torch.linalg.solve(h @ h.mT + torch.eye(17), x), (17, 17), "than 16 rows"),
        (lambda x, h: (x + h).sort().values, (4097,), "than 4096 keys"),
    ],
)
def test_routines_too_long_for_a_thread_fall_back(emulator, step, shape, cause):
    def loop(xs, h):
        for x in xs:
            h = step(x, h)
        return h

    xs, h = randn(64, 2, *shape), randn(2, *shape)
    with pytest.warns(loopfuse.FallbackWarning, match=cause):
        result = loopfuse.compile(loop)(xs, h)
    assert torch.equal(result, loop(xs, h))
