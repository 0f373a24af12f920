"""Threads, processes, signals and lifetimes."""

import gc
import multiprocessing
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import loopfuse
from oracle import assert_fuses, assert_same, outcome, randn
from workloads import LSTM


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("batch", "width"), [(11, 64), (1, 256), (3, 256)])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_number_of_threads_gives_the_same_bits_twice(threads, count, batch, width):
    threads(count)
    model, xs = LSTM(width).double(), randn(30, batch, width)
    assert_fuses(model, xs, calls=1)
    compiled = loopfuse.compile(model, strict=True)
    torch.testing.assert_close(outcome(compiled, [xs]), outcome(compiled, [xs]), rtol=0, atol=0)


def test_calls_from_several_python_threads():
    model = LSTM(9).double()
    compiled, inputs = (
        loopfuse.compile(model, strict=True),
        [randn(10 + i % 3, 4, 9) for i in range(24)],
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda xs: outcome(compiled, [xs]), inputs))
    assert_same(results, [outcome(model, [xs]) for xs in inputs])


@loopfuse.compile(strict=True)
def smooth(xs):
    level = xs[0]
    for x in xs:
        level = 0.9 * level + 0.1 * x
    return level


class Smoothed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return smooth(torch.full((20, 2, 3), float(index)))


@pytest.mark.filterwarnings("ignore")
def test_forked_data_loader_workers():
    expected = torch.stack([Smoothed()[i] for i in range(4)])
    context = multiprocessing.get_context("fork")
    loader = torch.utils.data.DataLoader(
        Smoothed(), 4, num_workers=1, multiprocessing_context=context
    )
    assert torch.equal(next(iter(loader)), expected)


def test_ctrl_c_stops_a_long_kernel():
    @loopfuse.compile(strict=True)
    def endless(h, steps):
        for _ in range(steps):
            h = h.sin()
        return h

    endless(torch.ones(4, 4096), 10)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            endless(torch.ones(4, 4096), 10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_nothing_outlives_a_call_without_the_collector():
    model = LSTM(9).double()
    compiled = loopfuse.compile(model, strict=True)
    compiled(randn(10, 4, 9)).sum().backward()
    gc.disable()
    try:
        xs = randn(10, 4, 9)
        result = compiled(xs)
        result.sum().backward()
        watched = [weakref.ref(xs), weakref.ref(result)]
        del xs, result
        assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()
    weight = weakref.ref(model.ih.weight)
    del model, compiled
    gc.collect()
    assert weight() is None


@pytest.mark.large
def test_tensors_past_two_billion_elements():
    @loopfuse.compile(strict=True)
    def count(xs):
        total, ys = torch.zeros(xs.shape[1:]), []
        for x in xs:
            total = total + x
            ys.append(total % 2 == 1)
        return total, torch.stack(ys)

    xs = torch.zeros(2**13 + 9, 2**9, 2**9, dtype=torch.bool)
    xs[-3:, -1, -1] = True
    total, ys = count(xs)
    assert ys.numel() > 2**31
    assert total.sum() == total[-1, -1] == 3
    assert ys[-4:, -1, -1].tolist() == [False, True, False, True]
    assert ys.count_nonzero() == 2


@pytest.mark.large
def test_gradients_past_two_billion_elements():
    @loopfuse.compile(strict=True)
    def last_state(gains, h):
        for gain in gains:
            h = h.sin() + gain
        return h

    # The elements are all alike, so one of them gives the expected gradient.
    gains = torch.full((2**13 + 9,), 0.5, requires_grad=True)
    start = torch.zeros(2**9, 2**9)
    (actual,) = torch.autograd.grad(last_state(gains, start).mean(), gains)
    (expected,) = torch.autograd.grad(last_state.__wrapped__(gains, start[0, 0]), gains)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.mark.large
def test_memory_stays_flat_over_ten_thousand_training_steps():
    model = loopfuse.compile(LSTM(16), strict=True)
    optimizer = torch.optim.Adam(model.parameters())

    def train(steps):
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.randn(10 + step % 50, 2 + step % 7, 16)).square().mean().backward()
            optimizer.step()
        gc.collect()
        return resident_bytes()

    warm = train(1000)
    assert train(10_000) - warm < 2 * 2**20
